"""Hugging Face's Trainer and Lightning hang, and are started again."""

import sys
from pathlib import Path

import pytest

from tests.support.processes import needs_module, until
from tests.support.restarts import RESUME, trainers_in
from tests.support.serve import BIN, STANDINS

pytestmark = [pytest.mark.heavy, needs_module("transformers", "lightning")]

HF = f"{STANDINS / 'hf_train.py'} --max_steps 60 --save_steps 20 --save_total_limit 2"
HANGING = "--output_dir out --step_seconds 0.1 --hang_at 45 --hang_once"
LAUNCHERS = {
    "python": sys.executable,
    "torchrun": f"{BIN / 'torchrun'} --standalone --nproc-per-node 2",
}


async def hung(node, line, env=RESUME):
    node.shell(f"exec {line} > train.log 2>&1", env)
    await until(lambda: any(node.folder.glob("*/.hung")), 120, what=lambda: node.log)
    return await node.new_run()


# tests/end_to_end/test_restart.py compares the weights of a Trainer that has no launcher.
async def test_two_ranks_end_with_the_weights_of_an_undisturbed_run(node, tmp_path):
    command = f"{LAUNCHERS['torchrun']} {HF}"
    undisturbed = node.shell(f"{command} --output_dir out --step_seconds 0", cwd=tmp_path)
    await until(lambda: undisturbed.poll() is not None, 120)
    run = await hung(node, f"{command} {HANGING}")
    (node.folder / "out" / "checkpoint-50").mkdir()
    (node.folder / "out" / "checkpoint-50" / "config.json").write_text("{}")
    assert f"{command} " in (await node.plan(run)).plan.command  # the launcher's, not a rank's

    relaunch = await node.restart(run, timeout=120)

    assert (relaunch.verdict, relaunch.checkpoint.step) == ("resumed", 40)
    assert 40 < relaunch.step < 60
    assert (await node.ended(await node.new_run([run]), 120)).outcome == "finished"
    weights = "out/checkpoint-60/model.safetensors"
    assert (node.folder / weights).read_bytes() == (tmp_path / weights).read_bytes()
    (aside,) = relaunch.put_aside.values()
    assert Path(aside, "config.json").exists()  # its rotation has not found it


@pytest.mark.parametrize("launcher", LAUNCHERS)
async def test_a_trainer_that_ignores_the_resume_is_killed_before_it_rotates(node, launcher):
    run = await hung(node, f"{LAUNCHERS[launcher]} {HF} {HANGING} --ignore_resume")

    relaunch = await node.restart(run, timeout=120)

    assert relaunch.verdict == "from_start"
    assert relaunch.step < 20
    await until(lambda: not trainers_in(node.folder))
    assert node.saves == ["checkpoint-20", "checkpoint-40"]


@pytest.mark.parametrize(
    ("option", "verdict"), [("", "resumed"), ("--ignore_resume", "from_start")]
)
async def test_a_trainer_without_a_bar_is_judged_although_its_log_is_buffered(
    node, option, verdict
):
    run = await hung(node, f"{sys.executable} {HF} {HANGING} --disable_tqdm {option}")
    relaunch = await node.restart(run, timeout=120)
    assert relaunch.verdict == verdict
    assert "checkpoint-40" in node.saves


@pytest.mark.parametrize("bar", ["", "--tqdm"])
@pytest.mark.parametrize(("flag", "verdict"), [("--resume", "resumed"), ("--typo", "from_start")])
async def test_lightning_which_counts_per_epoch_and_saves_in_a_new_folder(node, bar, flag, verdict):
    line = f"{sys.executable} {STANDINS / 'lightning_train.py'} --hang_at 350 {bar}"
    run = await hung(node, line, {"GPUWARD_RESUME_ARGS": f"{flag} {{checkpoint}}"})

    relaunch = await node.restart(run, timeout=120)

    assert relaunch.checkpoint.path.endswith("version_0/checkpoints/epoch=2-step=300.ckpt")
    assert relaunch.verdict == verdict, (relaunch, node.log[-500:])
