"""Restarts of real processes, bare and under real schedulers, through a remote collector."""

import asyncio
import re
from contextlib import AsyncExitStack

import pytest

from tests.support.dying import DYING_BOT, DYING_COLLECTOR
from tests.support.processes import needs_module, until
from tests.support.restart_lab import restart_lab
from tests.support.serve import slack_settings

pytestmark = pytest.mark.heavy

BOTH = pytest.mark.parametrize("place", ["bare", "slurm"])
QUICK = {"rules.stall.after": "4s", "cancel.grace": "1s"}
TRAINER = "--max_steps 40 --save_steps 10 --save_total_limit 2 --step_seconds 0.1"


@pytest.fixture
async def open_lab(request, place, children, tmp_path):
    cluster = None if place == "bare" else request.getfixturevalue(place)
    async with AsyncExitStack() as stack:
        yield lambda settings=None, **options: stack.enter_async_context(
            restart_lab(cluster, children, tmp_path, settings, **options)
        )


async def resumed_once(lab):
    await lab.bot.prints("has resumed", 90)
    await asyncio.sleep(2)
    assert (lab.starts, len(lab.trainers())) == (2, 1)
    assert "has failed" not in lab.bot.output
    assert lab.logs.count("step 1/") == 1  # the old log is kept, and the run did not begin again


@needs_module("torch", "transformers")
@BOTH
@pytest.mark.parametrize("by", ["click", "policy"])
async def test_a_hung_trainer_ends_with_the_weights_of_an_undisturbed_one(
    open_lab, machine, slack, place, by
):
    # The default limit takes a minute and a half to pass, so only one case waits for it.
    limit = {} if (by, place) == ("policy", "bare") else {"rules.stall.after": "30s"}
    lab = await open_lab(slack_settings(slack) | {"cancel.grace": "1s"} | limit)
    variables = {"GPUWARD_AUTO_RESTART": "stall"} if by == "policy" else {}
    lab.train_for_real(TRAINER, 27, **variables)
    await lab.bot.run_where(lambda run: run["step"] == 27, 240)
    undisturbed = machine.start("hf_train.py", f"--output_dir undisturbed {TRAINER}")
    stall = await slack.wait_for("stalled", 180)
    if by == "click":
        refusal = await (await slack.click(stall, "Restart…", "U2")).wait("not allowed")
        assert refusal.buttons == []
        offer = await (await slack.click(stall, "Restart…")).wait("Would resume from")
        assert "out/checkpoint-20 (step 20)" in offer.text
        assert "7 steps" in offer.text
        await slack.click(offer, "Restart now")
    resumed = await slack.wait_for("has resumed", 240, thread_ts=stall.ts)
    assert 20 < int(re.search(r"at step (\d+)", resumed.text)[1]) <= 40

    await until(lambda: "train() returned at step 40" in lab.logs, 120)
    await until(lambda: undisturbed.poll() == 0, 240)
    weights = "checkpoint-40/model.safetensors"
    expected = (machine.folder / "undisturbed" / weights).read_bytes()
    assert (lab.folder / "out" / weights).read_bytes() == expected
    assert "27/40" in lab.logs
    assert not [each for each in slack.messages if each.matches("has failed")]


@BOTH
async def test_save_and_restart_loses_no_step(open_lab):
    lab = await open_lab()
    lab.train("--save_every 1000")
    await lab.bot.run_where(lambda run: (run["step"] or 0) > 20)
    done = await lab.bot.cli("restart", lab.job or "resumable_train", "--save")
    assert done.returncode == 0, done.stdout + done.stderr
    await resumed_once(lab)
    steps = re.findall(r"step (\d+)/", lab.logs)
    assert len(steps) == len(set(steps))


@pytest.mark.parametrize("place", ["grid_engine"])
async def test_grid_engine_reschedules_a_hung_job(open_lab):
    lab = await open_lab(QUICK)
    lab.train("--hang_at 30", GPUWARD_AUTO_RESTART="stall")
    await resumed_once(lab)
    assert lab.cluster.state(lab.job) == "Rr"


@pytest.mark.parametrize("place", ["slurm"])
async def test_a_job_can_be_restarted_on_another_node(open_lab, slack):
    lab = await open_lab(QUICK | slack_settings(slack), collectors=2)
    lab.train("--hang_at 30")
    stall = await slack.wait_for("stalled on gpu1", 60)
    offer = await (await slack.click(stall, "Restart…", "U2")).wait("scontrol requeue")
    await slack.click(offer, "Restart, avoiding gpu1", "U2")
    await slack.wait_for("has resumed", 90, thread_ts=stall.ts)
    assert [each.environ()["SLURMD_NODENAME"] for each in lab.trainers()] == ["gpu2"]


@BOTH
async def test_a_crash_is_restarted_by_policy(open_lab):
    lab = await open_lab(QUICK)
    lab.train("--crash_at 50", GPUWARD_AUTO_RESTART="failed")
    await lab.bot.prints("has resumed", 90)
    assert lab.starts == 2
    await lab.bot.prints("It has been started again")


@pytest.mark.parametrize("place", ["bare"])
async def test_a_crash_loop_ends_after_three_restarts(open_lab):
    lab = await open_lab({"cancel.grace": 0})
    lab.train("--crash_at 35 --crash_always", GPUWARD_AUTO_RESTART="failed")
    await lab.bot.prints("3 times in a row without a new checkpoint", 120)
    assert lab.starts == 4


@BOTH
async def test_a_run_that_begins_again_is_stopped_before_its_first_save(open_lab):
    lab = await open_lab(QUICK)
    lab.train(
        "--save_every 50 --hang_at 110 --on_resume ignore", GPUWARD_AUTO_RESTART="stall,failed"
    )
    await lab.bot.run_where(lambda run: run["step"] == 110)
    saves = {path: path.read_bytes() for path in lab.folder.glob("out/checkpoint-*/*")}
    await lab.bot.prints("began from the start", 90)
    await until(lambda: not lab.trainers())
    await asyncio.sleep(4)
    assert {path: path.read_bytes() for path in lab.folder.glob("out/checkpoint-*/*")} == saves
    assert lab.starts == 2
    assert "resumed" not in lab.bot.output
    assert "has failed" not in lab.bot.output


@pytest.mark.parametrize(
    ("place", "stage"),
    [("bare", stage) for stage in ("warning", "preparing", "ending", "starting", "verifying")]
    + [("slurm", stage) for stage in ("killing", "ending_job", "starting", "releasing")],
)
async def test_a_bot_that_is_killed_starts_the_run_once(open_lab, stage):
    lab = await open_lab(QUICK, program=["python", "-c", DYING_BOT, stage])
    lab.train("--hang_at 30", GPUWARD_AUTO_RESTART="stall")
    await until(lambda: lab.bot.process.poll() == -9, 90, what=lambda: lab.bot.output)
    await lab.bot.start()
    await resumed_once(lab)


@pytest.mark.parametrize(
    ("place", "request_kind"),
    [("bare", kind) for kind in ("prepare", "end", "start_again", "check_resume")]
    + [("slurm", kind) for kind in ("end", "start_again")],
)
async def test_a_collector_that_is_killed_starts_the_run_once(open_lab, request_kind):
    lab = await open_lab(QUICK)
    lab.collectors["gpu1"].kill()
    lab.collect("gpu1", ["python", "-c", DYING_COLLECTOR, request_kind])
    lab.train("--hang_at 30", GPUWARD_AUTO_RESTART="stall")
    await until(lambda: lab.collectors["gpu1"].poll() == -9, 90, what=lambda: lab.bot.output)
    lab.collect("gpu1")
    await resumed_once(lab)
