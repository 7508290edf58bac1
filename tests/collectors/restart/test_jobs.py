"""A job's run is prepared and checked, but its scheduler starts it. The test plays that part."""

import asyncio
from pathlib import Path

import pytest

from collectors.events import ErrorEvent, ProgressEvent, RunEvent
from collectors.requests import CheckResume
from tests.support.processes import until
from tests.support.restarts import RESTART, trainers_in

JOB = {"SLURM_JOB_ID": "7", "GPUWARD_RESUMES": "1", "SOME_NAME": "plain-value"}
SCRIPT = "TRAIN --resume --save_every 30 --half_save_at 90"


@pytest.mark.parametrize("redirection", ["> train.log", ">> train.log", "> new.log"])
@pytest.mark.parametrize(
    ("on_resume", "verdict"), [("resume", "resumed"), ("ignore", "from_start")]
)
@pytest.mark.heavy
async def test_only_the_new_attempts_output_is_judged(node, redirection, on_resume, verdict):
    node.shell(f"{SCRIPT} --step_seconds 0.005 > train.log 2>&1; echo next > next.txt", JOB)
    run = await node.new_run()
    await node.stuck()
    plan = (await node.plan(run)).plan
    assert (plan.command, plan.log, plan.checkpoint.step) == (None, None, 60)
    assert not any("plain-value" in p.read_text() for p in node.state_dir.rglob("*.json"))
    await node.kill(run)

    relaunch = (await node.start(run)).relaunch

    assert (relaunch.pid, node.saves) == (None, ["checkpoint-30", "checkpoint-60"])
    logs = [str(node.folder / redirection.split()[1])]
    await asyncio.sleep(0.3)
    assert not trainers_in(node.folder)
    waiting = await node.ask(CheckResume, run, cancel=RESTART, logs=logs)
    assert waiting.relaunch.verdict is None
    node.shell(f"exec {SCRIPT} --on_resume {on_resume} {redirection} 2>&1", JOB)
    assert (await node.verdict(run, logs=logs)).verdict == verdict
    assert Path(relaunch.spare_copy).exists() == (verdict == "from_start")
    await until(lambda: "checkpoint-90" in node.saves)  # only its scheduler may stop a job


async def test_a_requeued_jobs_old_lines_are_not_taken_for_the_new_runs(node):
    script = "exec TRAIN --resume --crash_at 30 --gate gate >> train.log 2>&1"
    node.shell(script, JOB)
    run = await node.new_run()
    await node.ended(run)
    await node.start(run)
    (node.folder / "gate").touch()
    node.shell(script, JOB)
    new = await node.new_run([run])
    await until(lambda: node.events_of(RunEvent, new)[-1].logs)
    await asyncio.sleep(0.3)
    assert node.events_of((ProgressEvent, ErrorEvent), new) == []
    assert "already been started" in (await node.start(run, "89abcdef")).refusal
