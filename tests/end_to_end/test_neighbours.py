"""One run's files are never taken for another's, nor an old save for a new one."""

import asyncio
import re
import shutil
import sys
import zipfile

import pytest

from tests.support.processes import until

pytestmark = pytest.mark.heavy

# Saves best.pt and then rewrites last.pt, both slowly, every 40 steps.
TWO_FILES = """
import signal, sys, time, zipfile
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
for step in range(1, 10**6):
    time.sleep(0.1)
    print(f"step {step} loss 1.0", flush=True)
    for name, seconds in (("best", 0), ("last", 2)) if step % 40 == 0 else ():
        with zipfile.ZipFile(f"out/{name}.pt", "w") as file:
            file.writestr("archive/data.pkl", bytes(50_000))
            file.fp.flush()
            time.sleep(seconds)
            file.writestr("archive/version", "3")
"""

PARENT_SAVES = """
import multiprocessing, pathlib, signal, sys, time
def train():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for step in range(1, 10**6):
        time.sleep(0.1)
        print(f"step {step} loss 1.0", flush=True)
(worker := multiprocessing.Process(target=train)).start()
worker.join()
(folder := pathlib.Path("out/checkpoint-9999")).mkdir(parents=True)
(sentinel := folder / "checkpoint-is-incomplete.txt").touch()
for size in range(1, 17):
    (folder / "weights.bin").write_bytes(bytes(1000 * size))
    time.sleep(0.5)
(folder / "trainer_state.json").write_text('{"global_step": 9999}')
sentinel.unlink()
"""


@pytest.mark.parametrize("options", ["--output_dir out", ""], ids=["named", "unnamed"])
async def test_a_neighbours_save_below_its_folder_does_not_end_the_wait(machine, options):
    bot = await machine.serve()
    never = machine.start("toy_train.py", options, log="a.log")
    saver = machine.start(
        "toy_train.py", "--output_dir out/b --save_every 30 --wait_for go", log="b.log"
    )
    machine.place([never.pid], [saver.pid])
    await bot.run_where(lambda run: run["output_dirs"] and saver.pid in run["pids"])
    bot.type(f"/cancel {never.pid}")
    bot.type("next")
    await bot.prints("after its next checkpoint")
    (machine.folder / "go").touch()
    await bot.run_where(lambda run: run["checkpoint"] and run["checkpoint"]["step"] >= 90)
    assert never.poll() is None
    assert (await bot.get(f"/v1/runs/{never.pid}"))["checkpoint"] is None


async def test_logs_in_its_folder_neither_blind_it_nor_fail_it(machine):
    (machine.folder / "out").mkdir()
    bot = await machine.serve()
    options = "--output_dir out --steps 80 --wait_for go"
    runs = [machine.start("toy_train.py", options, log=f"out/{name}.log") for name in "ab"]
    machine.place(*([run.pid] for run in runs))
    await bot.run_where(lambda run: len(run["logs"]) and runs[1].pid in run["pids"])
    (machine.folder / "out/eval.log").write_text("step 5000/6000\n")
    (machine.folder / "go").touch()
    await bot.run_where(lambda run: 20 < (run["step"] or 0) < 80)
    with (machine.folder / "out/eval.log").open("a") as log:
        log.write("Traceback (most recent call last):\nValueError: not ours\n")
    await until(lambda: bot.output.count("has finished") == 2, what=lambda: bot.output)
    assert len(re.findall(r"Step: +80/80", bot.output)) == 2


async def test_it_is_not_stopped_between_the_files_of_one_save(machine):
    (machine.folder / "out").mkdir()
    bot = await machine.serve()
    command = [sys.executable, "-c", TWO_FILES, "--output_dir", "out"]
    trainer = machine.children.start(command, log=machine.folder / "t.log", cwd=machine.folder)
    machine.place([trainer.pid])
    await bot.run_where()
    assert (await bot.cli("cancel", trainer.pid, "--after-checkpoint")).returncode == 0
    assert zipfile.is_zipfile(machine.folder / "out/last.pt")


async def test_a_save_from_just_before_the_signal_is_not_its_save(machine):
    (machine.folder / "out").mkdir()
    bot = await machine.serve()
    script = TWO_FILES.replace("% 40", "% 10**6")
    command = [sys.executable, "-c", script, "--output_dir", "out"]
    trainer = machine.children.start(command, log=machine.folder / "t.log", cwd=machine.folder)
    machine.place([trainer.pid])
    await bot.run_where()
    (machine.folder / "out/state.cpt").write_bytes(bytes(5000))
    await asyncio.sleep(0.1)
    assert "no new checkpoint" in (await bot.cli("cancel", trainer.pid, "--save")).stdout


async def test_a_copy_of_an_old_checkpoint_is_not_the_next_one(machine):
    bot = await machine.serve()
    trainer = machine.start("toy_train.py", "--output_dir out --save_every 10 --last_save 20")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: (run["step"] or 0) > 30)
    bot.type(f"/cancel {trainer.pid}")
    bot.type("next")
    await bot.prints("after its next checkpoint")
    await until(lambda: list(bot.state_dir.glob("cancels/*.json")))
    copy = machine.folder / "out/keep/checkpoint-20"
    shutil.copytree(machine.folder / "out/checkpoint-20", copy, copy_function=shutil.copy)
    step = (await bot.run_where())["step"]
    await bot.run_where(lambda run: run["step"] > step + 80 or trainer.poll(), 30)
    assert trainer.poll() is None


async def test_a_save_that_its_parent_writes_after_the_rank_has_gone_is_not_cut_short(machine):
    bot = await machine.serve()
    (machine.folder / "parent_train.py").write_text(PARENT_SAVES)
    command = [sys.executable, "parent_train.py", "--output_dir", "out"]
    parent = machine.children.start(command, log=machine.folder / "t.log", cwd=machine.folder)
    (rank,) = await machine.below(parent)
    machine.place([rank])
    await bot.run_where()
    assert "Saved and cancelled" in (await bot.cli("cancel", rank, "--save")).stdout
