"""A real Trainer leaves a checkpoint that it can resume from, however it was started."""

import json
import re
import sys

import pytest

from tests.support.processes import needs_module, until
from tests.support.serve import BIN, STANDINS

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400), needs_module("torch", "transformers")]

OPTIONS = "--output_dir out --max_steps 5000 --workers 2 --step_seconds 0.3"
TRAIN = f"{sys.executable} {STANDINS / 'hf_train.py'} {OPTIONS}"


async def cancel_and_resume(bot, children, folder, name, way="--save"):
    await bot.run_where(lambda run: (run["step"] or 0) >= 3, 200)
    result = await bot.cli("cancel", name, way)
    assert result.returncode == 0, result.stdout + result.stderr
    path = re.search(r"Checkpoint: (\S+)", result.stdout)[1]
    step = json.loads((folder / path / "trainer_state.json").read_text())["global_step"]
    log = folder / "resumed.log"
    # With no path, it resumes from the highest number, and crashes if that one is incomplete.
    resume = f"{TRAIN} --workers 0 --max_steps {step + 2} --resume"
    resumed = children.start(resume, log=log, cwd=folder)
    await until(lambda: resumed.poll() is not None, 200)
    assert f"train() returned at step {step + 2}" in log.read_text()
    assert f"| 1/{step + 2} [" not in log.read_text()
    return result.stdout


async def test_through_tee(machine):
    bot = await machine.serve()
    shell = machine.children.start(f"{TRAIN} --jit 2>&1 | tee train.log", cwd=machine.folder)
    machine.place(await machine.below(shell))
    await cancel_and_resume(bot, machine.children, machine.folder, "hf_train")


async def test_under_two_rank_torchrun_with_a_save_longer_than_its_shutdown_timeout(machine):
    bot = await machine.serve()
    launcher = f"{BIN / 'torchrun'} --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    command = (
        f"{launcher} {STANDINS / 'hf_train.py'} {OPTIONS} --jit --save_seconds 40 > t.log 2>&1"
    )
    shell = machine.children.start(
        f"{command}; true", env={"GLOO_SOCKET_IFNAME": "lo"}, cwd=machine.folder
    )
    machine.place(*([pid] for pid in await machine.below(shell, 2)))
    await cancel_and_resume(bot, machine.children, machine.folder, "hf_train")
    assert len(list(machine.folder.glob("out/checkpoint-*/rng_state_?.pth"))) == 2


async def test_without_just_in_time_saving_after_its_next_checkpoint(machine):
    bot = await machine.serve()
    trainer = machine.start("hf_train.py", f"{OPTIONS} --save_steps 25 --save_seconds 2")
    machine.place([trainer.pid])
    way = "--after-checkpoint"
    report = await cancel_and_resume(bot, machine.children, machine.folder, trainer.pid, way)
    assert int(re.search(r"\(step (\d+)", report)[1]) % 25 == 0


@pytest.mark.parametrize(
    ("scheduler", "launch", "options"),
    [
        ("slurm", "", ["-w", "gpu1", "--gres=gpu:1"]),
        ("slurm", "srun ", ["-w", "gpu1", "--gres=gpu:1"]),
        ("grid_engine", "", ["-l", "gpu=1"]),
    ],
)
async def test_in_a_job_whose_script_would_carry_on(
    request, site, children, scheduler, launch, options
):
    cluster = request.getfixturevalue(scheduler)
    lab = await site(cluster)
    job = cluster.submit(
        f"{launch}{TRAIN} --jit --save_seconds 3\nsleep 600", *options, user="root"
    )
    await lab.place_job(job)
    report = await cancel_and_resume(lab.bot, children, cluster.folder, job)
    assert f"Job {job} has left the queue." in report
    assert cluster.state(job) in ("CANCELLED", None)
