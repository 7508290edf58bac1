"""A real bot, while its driver, its clock or one of its own rules fails."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.parts import Publisher, alerts_about, becomes, command, problems, replies_to, stop
from tests.standins.nvml import Gpu, Process
from tests.support.processes import until
from tests.support.serve import STANDINS

pytestmark = pytest.mark.heavy

YEAR_S = 365 * 86_400
COLLECTING = {"collector.enabled": True, "collector.scheduler": "none"}


async def test_a_driver_call_that_never_returns(make_bot, slack, nvml):
    nvml.set([Gpu()])
    bot = await make_bot(COLLECTING | {"collector.driver_timeout": 2}, nvml.env).start()
    await until(lambda: bot.get("/v1/gpus"))
    nvml.set([Gpu(fail={"memory": "HANG"})])
    alert = await slack.wait_for("The driver has hung", 30)
    await becomes(bot, "collector")

    await Publisher(bot).stall("elsewhere")
    await slack.wait_for("run elsewhere .*stalled")
    await (await slack.command("/gpus", "runs")).wait("elsewhere")

    nvml.set([Gpu()])
    await until(lambda: replies_to(slack, alert), 40)
    await becomes(bot)
    assert len([m for m in slack.messages if not m.thread_ts and not m.user]) == 2


@pytest.fixture
def clock(tmp_path, nvml):  # `nvml` skips where there is no compiler
    """The variables for a process, and a function that sets its clock so far from the truth."""
    shim, step, source = tmp_path / "clock.so", tmp_path / "step", Path(__file__).parent
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source / "stepped_clock.c"], check=True)

    def set_off(seconds):
        (tmp_path / "next").write_text(str(seconds))
        (tmp_path / "next").replace(step)

    return {"LD_PRELOAD": str(shim), "CLOCK_STEP": str(step)}, set_off


async def test_a_stepped_clock_pauses_no_poll_and_raises_no_alert(
    make_bot, slack, nvml, children, clock, tmp_path
):
    env, set_off = clock
    script = [sys.executable, "-u", STANDINS / "toy_train.py", "--steps", 10**6]
    trainer = children.start(script, log=tmp_path / "train.log", cwd=tmp_path)
    nvml.set([Gpu(util=97, power_w=600, processes=[Process(trainer.pid)])])
    limits = {"rules.stall.after": 60, "rules.node_down.after": 60}
    bot = await make_bot(COLLECTING | limits, nvml.env | env).start()
    step = (await bot.run_where())["step"]
    for off_s, said in ((-3600, "back by 1h"), (30 * YEAR_S, "forwards by"), (0, "back by 1095")):
        set_off(off_s)
        await bot.prints(f"The clock was set {said}")
        for _ in range(3):
            step = (await bot.run_where(lambda run, at=step: run["step"] > at, 15))["step"]
    assert (slack.messages, await problems(bot)) == ([], set())
    assert "Traceback" not in bot.output


async def test_a_lost_answer_is_found_by_a_bot_whose_clock_is_ahead(make_bot, slack, clock):
    env, set_off = clock
    set_off(7200)
    bot = await make_bot({"slack.channel": "C1"}, env).start()
    slack.drop_next_post = True
    await Publisher(bot).stall("once")
    await bot.prints("being delivered again")
    assert len(alerts_about(slack, "once")) == 1


async def test_a_second_bot_on_the_folder_disturbs_nothing(make_bot, slack):
    bot = await make_bot().start()
    second = await bot.cli("serve")
    assert second.returncode == 1
    assert f"Another gpuward is using {bot.state_dir}" in second.stderr
    await Publisher(bot).stall("still")  # through the socket, which is still the first one's
    await slack.wait_for("run still .*stalled")


BROKEN_RULE = """
from bot.cli.main import app
from bot.rules.nan_loss import NanLoss
NanLoss.judge = lambda *_: 1 / 0
app()
"""


async def test_a_rule_that_raises_is_reported_once(make_bot, slack):
    bot = await make_bot().start(program=("python", "-c", BROKEN_RULE))
    box = Publisher(bot)
    for name in ("one", "two"):
        await box.stall(name)
        await slack.wait_for(f"run {name} .*stalled")
    assert bot.output.count("The nan_loss rule failed") == 1
    assert json.loads(await command(bot, "runs"))["failed"] is False
    assert (await stop(bot))[0] == 0
