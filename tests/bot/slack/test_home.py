"""The Home tab."""

import asyncio

import pytest

from bot.config import SlackSettings
from bot.slack.manifest import manifest
from tests.standins.slack.workspace import Workspace
from tests.support.processes import until


async def opened(slack, user="U1"):
    await slack.open_home(user)
    return await slack.home("My runs", user)


async def test_each_member_sees_their_own_runs_and_alerts(start, slack):
    async with start(commands=True) as bot:
        await bot.train(silent_s=600, name="<!here>")
        await slack.wait_for("stalled")
        await slack.open_home("U3", tab="messages")
        ana, bo = await opened(slack), await opened(slack, "U2")
        assert list(slack.homes) == ["U1", "U2"]
        assert ana.matches("My runs.*<!here>.*My alerts.*stalled.*Free GPUs.*My settings")
        assert bo.matches("0 runs.*0 open alerts") and not ana.mentions
        assert "not linked" in (await opened(slack, "U3")).text

        await slack.click(ana, "Acknowledge")
        await slack.home("My alerts.*acknowledged by ana")


async def test_a_cancel_is_asked_confirmed_and_reported_there(start, slack):
    async with start(commands=True) as bot:
        await bot.train()
        home = await opened(slack)
        await slack.click(home, "Cancel…")
        await slack.home("Nothing stops until you choose")
        assert bot.requests == []
        await slack.click(home, "Cancel now")
        await slack.home("Could not cancel")
        await slack.click(home, "Back")
        await slack.home("My runs")
    assert bot.requests


async def test_a_slow_answer_does_not_replace_a_later_page(start, slack):
    asked, released, answered = asyncio.Event(), asyncio.Event(), asyncio.Event()
    async with start(commands=True) as bot:
        await bot.train()
        press = bot.bot.commands.press

        async def slowly(*arguments):
            asked.set()
            await released.wait()
            reply = await press(*arguments)
            answered.set()
            return reply

        bot.bot.commands.press = slowly
        home = await opened(slack)
        await slack.click(home, "Details")
        await asked.wait()
        await slack.click(home, "Refresh")
        await until(lambda: len(home.revisions) == 2)
        released.set()
        await answered.wait()
        await bot.settle()
    assert not home.matches("has run for")


async def test_a_failed_publish_is_tried_again(start, slack, answers):
    slack.fail_next["views.publish"] = "internal_error"
    async with start(commands=True):
        await opened(slack)
    assert answers("views.publish") == ["internal_error", "ok"]


async def test_an_app_without_the_tab_keeps_working(start, slack, complaints):
    slack.has_home_tab = False
    async with start(commands=True):
        await slack.open_home()
        await until(complaints)
        await (await slack.command("/gpus")).wait("No GPUs")
    assert "Turn on the Home tab" in complaints()[0]


def test_a_post_only_app_has_no_tab():
    workspace = Workspace()
    workspace.install(manifest(SlackSettings(), post_only=True))
    assert (workspace.has_home_tab, workspace.events) == (False, set())


@pytest.mark.heavy
async def test_the_page_fits_with_many_runs_and_alerts(team):
    await team.start()
    for number in range(60):
        await team.train(f"{'<&>' * 20}{number}", node=f"n{number}")
    await team.hang(*((run.nodes[0], run.id) for run in team.engine.cluster.runs.values()))
    await until(lambda: sum(alert.state == "firing" for alert in team.engine.alerts) == 60)
    home = await opened(team.slack)
    assert home.matches(
        "60 runs.*… and 50 more.*60 open alerts.*… and 50 more.*52 more.*My settings"
    )


async def test_settings_change_in_place_at_home_and_in_a_private_reply(start, slack):
    async with start(commands=True):
        await slack.choose(await opened(slack), "Nothing", beside="Hear of")
        await slack.home("My runs.*You hear of: nothing")
        card = await (await slack.command("/gpus", "settings")).wait()
        click = await slack.choose(card, "^Everything$")
        assert await click.wait("You hear of: everything") is card


async def test_a_run_that_was_handed_over_is_on_the_deputys_page(start, slack):
    async with start(commands=True) as bot:
        await bot.train()
        await (await slack.command("/gpus", "handover llama <@U2|bob>")).wait()
        assert (await opened(slack, "U2")).matches("1 run.*llama")
