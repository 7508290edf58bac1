"""A root collector reads with the owner's rights, and no file holds up another run's."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import NOBODY, needs_root, until


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o777)
        yield Path(name)


@pytest.mark.heavy
@needs_root
async def test_a_link_to_a_file_that_the_owner_cannot_read_is_refused(machine, open_folder):
    runs = {}
    for name, mode in [("secret", 0o600), ("public", 0o644)]:
        (open_folder / name).touch(mode)
        (open_folder / f"{name}.log").symlink_to(open_folder / name)
        env = {"GPUWARD_LOG": str(open_folder / f"{name}.log")}
        runs[name] = machine.children.start(["sleep", "600"], env=env, user=NOBODY, group=NOBODY)
        (open_folder / name).write_text(f"step 42 loss 1.0 {name} words\n")
    machine.place(*([run.pid] for run in runs.values()))
    bot = await machine.serve()
    assert (await bot.run_where())["pids"] == [runs["public"].pid]
    shown = (await bot.cli("gpus", f"log {runs['secret'].pid}")).stdout
    assert "no log that gpuward can read" in shown and "secret words" not in shown
    assert (await bot.get(f"/v1/runs/{runs['secret'].pid}"))["step"] is None


@needs_root
@pytest.mark.heavy
async def test_a_fifo_and_a_blocked_read_delay_no_other_run(machine):
    os.mkfifo(machine.folder / "fifo.log")
    piped = machine.children.start(
        ["sleep", "600"], env={"GPUWARD_LOG": f"{machine.folder}/fifo.log"}
    )
    # While a process holds a write lease on a file, opening that file blocks for 45 seconds.
    lease = (
        "import fcntl, signal, time; signal.signal(signal.SIGIO, signal.SIG_IGN); "
        "f = open('leased.log', 'w'); fcntl.fcntl(f, fcntl.F_SETLEASE, fcntl.F_WRLCK); "
        "open('ready', 'w'); time.sleep(600)"
    )
    blocked = machine.children.start([sys.executable, "-c", lease], cwd=machine.folder)
    await until((machine.folder / "ready").exists)
    healthy = machine.start("toy_train.py", "")
    machine.place([piped.pid], [blocked.pid], [healthy.pid])
    bot = await machine.serve()

    async def is_blocked():
        return "not answering" in (await bot.cli("gpus", blocked.pid)).stdout

    await until(is_blocked, 30)
    step = (await bot.run_where())["step"]
    await bot.run_where(lambda run: (run["step"] or 0) > step + 10, 10)
    assert await is_blocked()
    bot.process.terminate()
    assert bot.process.wait(10) == 0
