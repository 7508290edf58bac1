"""A real bot, while Slack misbehaves."""

import asyncio

import pytest

from tests.faults.parts import Publisher, alerts_about, replies_to, stop
from tests.support.processes import until

pytestmark = pytest.mark.heavy


def refusals(slack, answer):
    return sum(given == answer for _, _, given in slack.calls)


async def test_one_fault_after_another_loses_nothing_and_doubles_nothing(make_bot, slack):
    slack.refuse_sockets = True
    bot = await make_bot().start()
    box = Publisher(bot)

    async def arrives(name):
        await until(lambda: alerts_about(slack, name), 40, what=lambda: bot.output)

    await box.stall("socketless")
    await arrives("socketless")
    await until(lambda: refusals(slack, "503") >= 3)
    slack.refuse_sockets = False
    await slack.connected(30)
    assert bot.output.count("commands will not work") == 1

    slack.drop_next_post = True
    await box.stall("hung-up")
    await arrives("hung-up")
    await bot.prints("being delivered again")

    slack.outage, before = True, refusals(slack, "503")
    await box.stall("outage")
    await until(lambda: refusals(slack, "503") >= before + 3)
    slack.outage = False
    await arrives("outage")
    assert bot.output.count("Could not deliver a message: Slack failed (503)") == 1

    slack.channels["C1"].archived = True
    await box.stall("archived")
    await until(lambda: refusals(slack, "is_archived") >= 2)
    slack.channels["C1"].archived = False
    await arrives("archived")
    assert bot.output.count("Unarchive the channel") == 1

    slack.burst = 1
    names = ["socketless", "hung-up", "outage", "archived"]
    for name in names:
        await box.finish(name)
    await until(lambda: all(replies_to(slack, alerts_about(slack, n)[0]) for n in names), 40)
    assert refusals(slack, "ratelimited")
    assert (await stop(bot))[0] == 0
    for name in names:
        (alert,) = alerts_about(slack, name)
        assert len(replies_to(slack, alert)) == 1
    assert "Traceback" not in bot.output


async def test_sigterm_delivers_what_was_accepted(make_bot, slack):
    bot = await make_bot().start()
    await Publisher(bot).stall("last")
    status, took_s = await stop(bot)
    assert (status, took_s < 5) == (0, True)
    assert len(alerts_about(slack, "last")) == 1


async def test_sigterm_does_not_wait_for_a_slack_that_hangs(make_bot, slack, monkeypatch):
    bot = await make_bot().start()
    await slack.connected()
    hanging, answer = asyncio.Event(), slack._api

    async def hang(request, method):
        await answer(request, method)  # so the post arrives, and only its answer hangs
        hanging.set()
        await asyncio.Future()

    with monkeypatch.context() as patch:
        patch.setattr(slack, "_api", hang)
        await Publisher(bot).stall("last")
        await until(hanging.is_set)
        status, took_s = await stop(bot)
    assert (status, took_s < 5) == (0, True)

    await bot.start()
    await Publisher(bot, "other").stall("next")
    await slack.wait_for("run next .*stalled", 30)
    assert len(alerts_about(slack, "last")) == 1
