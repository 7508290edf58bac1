"""Settings, handovers and the on-call group, through a running bot and the Slack stand-in."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from bot.text.cards import Card, Notice
from tests.support.processes import until


async def test_settings_are_changed_by_tapping_and_survive_a_restart(team, slack):
    slack.timezones["U1"] = "Asia/Kolkata"
    await team.start()
    card = await team.click(await team.ask("settings"), "Send direct messages")
    await (await slack.choose(card, "22:00–07:00")).wait("Quiet hours: 22:00–07:00, Asia/Kolkata")
    there = datetime.now(ZoneInfo("Asia/Kolkata"))
    hours = "-".join(f"{there + timedelta(hours=each):%H:%M}" for each in (-1, 1))
    assert "it is quiet now" in (await team.ask(f"settings quiet {hours}")).text
    await team.ask("handover all <@U2|bob> 3d")
    await team.start()
    await team.train()
    await team.hang()
    alert = await slack.wait_for("stalled")
    assert (alert.visibility, alert.pings) == ("channel", {"U2"})
    assert "Acknowledged" in (await team.click(alert, "Acknowledge", "U2")).text
    await team.ask("settings quiet off")
    summary = await slack.wait_for("you missed 1 message.*stalled")
    assert [each for each in slack.messages if "U1" in each.pings] == [summary]


async def test_the_oncall_group_may_read_and_acknowledge_and_nothing_more(team, slack):
    slack.users["U4"], slack.groups["S2"] = "di@example.com", ["U4"]
    await team.start({"oncall_group": "S2"})
    await team.train()
    assert "not allowed" in (await team.ask("log train", "U4")).text
    await team.start({"oncall": "S2", "oncall_group": None})
    await team.train()
    await team.hang()
    alert = await slack.wait_for("stalled")
    assert "last lines" in (await team.ask("log train", "U4")).text
    for typed in ("cancel train", "restart train", "mute train", "mute gpu1", "watch train"):
        assert "not allowed" in (await team.ask(typed, "U4")).text
    assert "not allowed" in (await team.click(alert, "This is normal", "U4")).text
    assert "not allowed" in (await team.click(alert, "Acknowledge", "U2")).text
    assert "Snoozed" in (await team.click(alert, "Snooze", "U4")).text
    team.bot.bus.commit([Notice("down", Card("gpu9 is down", calls_oncall=True), "oncall")])
    assert (await slack.wait_for("gpu9 is down")).mentions == {"S2"}


@pytest.mark.heavy
async def test_one_persons_direct_messages_hold_back_no_alert(team, slack):
    await team.start()
    notes = [Notice(f"note{n}", Card(f"note {n}"), "direct", person="U2") for n in range(7)]
    team.bot.bus.commit([*notes, Notice("alert", Card("a real failure"))])
    await until(lambda: len(team.posted()) == 8, 60)
    assert team.posted()[-1].visibility == "dm"


@pytest.mark.heavy
async def test_copies_wait_behind_alerts_and_none_is_lost(team, slack):
    people = {f"user{n}": f"U{100 + n}" for n in range(20)}
    slack.users |= {member: f"{account}@example.com" for account, member in people.items()}
    await team.start({"users": people})
    for member in people.values():
        await team.ask("settings dm", member)
    del slack.users["U100"]  # has left the workspace
    storm = Notice("storm", Card("20 runs stalled", mention=tuple(people)), topic="stall")
    team.bot.bus.commit([storm, Notice("next", Card("a real failure"), topic="failed")])
    await until(lambda: not team.bot.bus.store.messages.unsent(), 60)
    assert [each.visibility for each in team.posted("stalled")] == ["channel", *["dm"] * 19]
    assert team.posted()[-1].visibility == "dm"
