"""`gpuward serve` as a process, with the terminal as its chat."""

import json
import os
import re
import shutil
import signal
import socket
import stat

import aiohttp
import pytest

from tests.standins.nvml import Gpu, MigDevice, Process
from tests.support.processes import needs_root, until
from tests.support.serve import BIN, ME, Served, gpuward


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine with no driver")
async def test_with_no_configuration_and_no_driver_it_says_so_once_and_runs(children, tmp_path):
    (tmp_path / "collectors.py").write_text("raise SystemExit('a user's own file was imported')")
    log = tmp_path / "serve.log"
    env = {"GPUWARD_CONFIG": "", "GPUWARD_COLLECTOR__INTERVAL": "0.1"}
    bot = children.start([BIN / "gpuward", "serve"], log=log, env=env, cwd=tmp_path)
    await until(lambda: "No NVIDIA GPU or driver" in log.read_text())

    listing = await gpuward("gpus")
    assert (listing.returncode, listing.stdout.splitlines()[0]) == (0, "No GPUs in sight")
    second = await gpuward("serve")
    assert second.returncode == 1
    assert "Another gpuward is using" in second.stderr

    bot.send_signal(signal.SIGTERM)
    assert bot.wait(10) == 0
    assert log.read_text().count("No NVIDIA GPU") == 1
    assert "Traceback" not in log.read_text()
    stopped = await gpuward("gpus")
    assert stopped.returncode == 1
    assert "Start `gpuward serve`" in stopped.stderr


async def test_alerts_print_and_commands_can_be_typed(machine):
    bot = await machine.serve({"rules.stall.after": 1})
    options = "--output_dir out --steps 50 --save_every 10 --hang_at 25 --hf_token=hf_" + "a" * 30
    trainer = machine.start("toy_train.py", options, env={"GPUWARD_RUN_NAME": "my\x1b[2Jrun"})
    machine.place([trainer.pid])
    await bot.prints(f"{ME}'s run myrun (gpu1:{trainer.pid}) has stalled on gpu1")
    bot.type(f"/GPUS {trainer.pid}\r")
    await bot.prints("has run for")
    assert re.search(r"Step: +25/50", bot.output)
    assert f"{machine.folder}/out/checkpoint-20 (step 20," in bot.output
    assert "\x1b" not in bot.output and "hf_aaa" not in bot.output

    bot.type(f"/cancel {trainer.pid}")
    await bot.prints("[1] Cancel now   [2]")
    bot.type("cancel")  # might mean "never mind"
    await bot.prints("Which run?")
    assert trainer.poll() is None
    bot.type(f"/cancel {trainer.pid}")
    bot.type("1")
    await bot.prints("without a save\n  Last good checkpoint")
    assert "5 steps lost" in bot.output


@pytest.mark.heavy
async def test_gpus_tells_free_from_busy_from_unknown(machine):
    sleeper = machine.children.start(["sleep", "600"])
    browser = Process(
        machine.children.start(["tail", "-f", os.devnull]).pid, 180, "compute+graphics"
    )
    sliced = [Process(sleeper.pid, gpu_instance=2)]
    machine.nvml.set(
        [
            Gpu(processes=[Process(os.getpid(), 4, "graphics"), browser]),
            Gpu(mig=[MigDevice(1), MigDevice(2)], processes=sliced),
            Gpu(processes=[Process(4_000_000, 9000)]),
            Gpu(fail={"processes": "UNKNOWN", "utilization": "UNKNOWN"}),
            Gpu(fail={"*": "GPU_IS_LOST"}),
        ]
    )
    bot = await machine.serve()
    await bot.run_where(lambda run: run["name"] == "sleep")
    rows = [line.split()[1:4] for line in (await bot.cli("gpus")).stdout.splitlines()[-6:]]
    assert rows == [
        ["0", "free", "0%"],
        ["1/1", "free", "?"],
        ["1/2", ME, "?"],
        ["2", "?", "0%"],
        ["3", "unknown", "?"],
        ["4", "lost", "?"],
    ]
    listed = json.loads((await bot.cli("gpus", "--json")).stdout)
    assert [gpu["status"] for gpu in listed] == ["free", "busy", "held", "unknown", "lost"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "line",
    [
        pytest.param("{train} > >(tee a.log >/dev/null)", id="process-substitution"),
        pytest.param("{train} | grep --line-buffered step | tee -a a.log", id="filter-then-tee"),
        pytest.param("({train}; true) | cat > a.log", id="subshell"),
        pytest.param("{train} > a.log 2> b.log", id="two-files"),
    ],
)
async def test_it_finds_the_log_unaided(machine, line):
    bot = await machine.serve()
    train = machine.command("toy_train.py", "--hang_at 9")
    shell = machine.children.start(line.format(train=train) + "; true", cwd=machine.folder)
    machine.place(await machine.below(shell))
    run = await bot.run_where(lambda run: run["step"] == 9)
    assert str(machine.folder / "a.log") in run["logs"]


@needs_root
@pytest.mark.heavy
async def test_a_run_in_a_container_is_followed_and_saved_by_its_host_paths(machine):
    bot = await machine.serve()
    for name in ("volume", "inside"):
        (machine.folder / name).mkdir()
    train = machine.command("toy_train.py", "--output_dir $PWD/inside/out --on_sigterm save")
    script = f"mount --bind volume inside && {train} > inside/train.log; true"
    command = ["unshare", "--mount", "--pid", "--fork", "bash", "-c", script]
    (rank,) = await machine.below(machine.children.start(command, cwd=machine.folder))
    machine.place([rank])
    run = await bot.run_where()
    assert run["logs"] == [str(machine.folder / "volume/train.log")]
    result = await bot.cli("cancel", rank, "--save")
    assert f"Checkpoint: {machine.folder}/volume/out/checkpoint-" in result.stdout


async def test_the_port_needs_the_admin_token(children, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    folder = tmp_path / ("long" * 40)  # too long for a socket's address
    folder.mkdir()
    bot = await Served(children, folder, {"server.listen": address}).start()
    token = (bot.state_dir / "admin_token").read_text().strip()
    for name in ("admin_token", "bot.sock", "gpuward.db"):
        assert stat.S_IMODE((bot.state_dir / name).stat().st_mode) == 0o600

    async def status(path, given):
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {given}"}) as session:
            return (await session.get(f"http://{address}{path}")).status

    for path in ("/v1/gpus", "/v1/runs", "/v1/alerts"):
        assert (await status(path, token), await status(path, "wrong")) == (200, 401)
    assert await status("/healthz", "") == 200
    env = os.environ | {"GPUWARD_SERVER__ADMIN_TOKEN": token}
    assert (await gpuward("gpus", "--json", "--url", f"http://{address}", env=env)).stdout == "[]\n"
