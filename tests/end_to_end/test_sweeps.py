"""A real shell loop starts a sweep, and its runs are told apart in Slack."""

import pytest

from tests.support.processes import until
from tests.support.serve import slack_settings

pytestmark = pytest.mark.heavy


async def test_runs_are_listed_and_cancelled_by_what_differs(machine, slack):
    train = machine.command("toy_train.py", "--lr $lr --port $RANDOM --api_key k3y$RANDOM")
    script = (
        "mkdir a b; for trial in 1e-4:a 3e-4:a 3e-4:b; do lr=${trial%:*}; "
        f"(cd ${{trial#*:}}; exec {train} > $lr.log) & done; wait"
    )
    loop = machine.children.start(script, cwd=machine.folder)
    machine.place(*([pid] for pid in await machine.below(loop, 3)))
    bot = await machine.serve(slack_settings(slack))
    await slack.connected()
    names = {f"toy_train lr={rest}" for rest in ("1e-4", "3e-4 dir=a", "3e-4 dir=b")}

    async def are_named():
        return {run["display_name"] for run in await bot.get("/v1/runs")} == names

    await until(are_named, 60)
    listed = await (await slack.command("/gpus", "runs", "U1")).wait(timeout=30)
    assert all(name in listed.text for name in names)
    prompt = await (await slack.command("/cancel", "toy_train lr=1e-4", "U1")).wait(timeout=30)
    await slack.click(prompt, "Cancel now")

    async def is_in_history():
        return "toy_train lr=1e-4" in (await bot.cli("history")).stdout

    await until(is_in_history, 60)
    assert len(await bot.get("/v1/runs")) == 2
