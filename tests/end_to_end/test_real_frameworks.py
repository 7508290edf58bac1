"""Real trainers, each followed with no help."""

import math

import pytest

from tests.support.processes import needs_module
from tests.support.serve import BIN, STANDINS

pytestmark = [pytest.mark.heavy, needs_module("torch", "transformers")]


async def test_a_trainer_is_followed_through_evaluations_saves_and_nan_to_its_end(machine):
    bot = await machine.serve()
    options = "--max_steps 40 --eval_steps 10 --save_steps 10 --nan_at 22 --step_seconds 0.3"
    trainer = machine.start("hf_train.py", f"--output_dir out {options}")
    machine.place([trainer.pid])
    run = await bot.run_where(lambda run: run["checkpoint"] and run["loss"], 200)
    assert run["total_steps"] == 40 and math.isfinite(float(run["loss"]))
    await bot.prints("has a NaN loss", 90)
    await bot.prints("has finished", 90)
    ended = await bot.get(f"/v1/runs/{trainer.pid}")
    assert (ended["step"], ended["checkpoint"]["step"]) == (40, 40)


@needs_module("lightning", "tensorboard", "rich")
async def test_lightning_is_followed_though_its_default_bar_writes_nothing(machine):
    bot = await machine.serve()
    trainer = machine.start("lightning_train.py", "")
    machine.place([trainer.pid])
    run = await bot.run_where(lambda run: (run["step"] or 0) > 150 and run["checkpoint"], 200)
    assert "Epoch" not in (machine.folder / "train.log").read_text()
    assert run["step"] % 50 == 49 and run["loss"] > 0 and run["epoch"] >= 1
    assert run["checkpoint"]["path"].startswith(f"{machine.folder}/lightning_logs/version_0/")


async def test_torchrun_is_one_run_and_its_failure_is_the_first_error(machine):
    bot = await machine.serve({"rules.clash.after": 0})
    launcher = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    options = ["--output_dir", "out", "--max_steps", 200, "--crash_at", 25]
    torchrun = machine.children.start(
        [*launcher, STANDINS / "hf_train.py", *options],
        log=machine.folder / "train.log",
        env={"GLOO_SOCKET_IFNAME": "lo"},
        cwd=machine.folder,
    )
    ranks = await machine.below(torchrun, 2)
    machine.place(ranks)
    run = await bot.run_where(timeout=200)
    assert set(run["pids"]) == {torchrun.pid, *ranks}
    await bot.prints("has failed", 90)
    assert "mat1 and mat2 shapes cannot be multiplied" in bot.output
    assert "ChildFailedError" not in bot.output and "clash" not in bot.output
    assert (await bot.get(f"/v1/runs/{torchrun.pid}"))["step"] == 25
