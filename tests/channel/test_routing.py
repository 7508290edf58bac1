import pytest

from tests.support.processes import until


@pytest.mark.heavy
async def test_hardware_goes_on_call_and_a_runs_trouble_to_its_owner_with_a_chart(team, slack):
    await team.start()
    await team.train()
    await team.sample("gpu2", xids=[79])
    await team.hang()
    fault, stall = await slack.wait_for("GPU fault"), await slack.wait_for("stalled")
    assert (fault.channel, fault.mentions, fault.pings) == ("C3", {"S1"}, {"U3"})
    assert (stall.channel, stall.pings) == ("C1", {"U1"})
    labels = [button.text for button in stall.buttons]
    assert labels == ["Acknowledge", "Snooze", "This is normal", "Log", "Cancel…"]
    (chart,) = await until(lambda: slack.files, 60)
    assert chart.data.startswith(b"\x89PNG") and chart.message.thread_ts == stall.ts

    assert "direct messages" in (await team.ask("chart train", "U2")).text
    assert slack.files[1].message.user == "U2"


async def test_only_an_unacknowledged_alert_escalates_as_a_new_message(team, slack):
    await team.start(alerts={"escalate": ["stall"], "escalate_after": 3})
    await team.train("seen")
    await team.train("unseen", "bo", "gpu2")
    await team.hang(("gpu1", "seen"), ("gpu2", "unseen"))
    seen = await slack.wait_for("run seen")
    assert "not allowed" in (await team.click(seen, "Acknowledge", "U2")).text
    await team.click(seen, "Acknowledge")
    escalated = await slack.wait_for("Unacknowledged", channel="C3")
    await team.delivered()
    assert "run unseen" in escalated.text and escalated.pings == {"U3"}
    assert "Acknowledged by ana" in seen.text
    assert [each for each in team.posted() if each.channel == "C3"] == [escalated]


async def test_endings_are_direct_and_only_for_runs_that_lasted(team, slack):
    await team.start()
    for run, user, age in [("long", "ana", 3600), ("short", "ana", 60), ("other", "cy", 3600)]:
        await team.train(run, user, started=team.time - age)
        await team.send("run_ended", run=run, outcome="finished")
    await team.delivered()
    direct, named = team.posted()
    assert (direct.visibility, direct.user) == ("dm", "U1") and "run long" in direct.text
    assert named.channel == "C1" and "cy's run other" in named.text


async def test_an_idle_reminder_is_direct(team, slack):
    await team.start(rules={"idle": {"after": 30}})
    await team.train(interactive=True)
    for _ in range(2):
        await team.hang()
    assert (await slack.wait_for("is idle")).user == "U1"


async def test_shadow_mode_tells_one_admin_and_cancels_nothing(team, slack):
    await team.start(alerts={"shadow": True})
    await team.train()
    await team.sample("gpu2", xids=[79])
    await team.hang()
    await slack.wait_for("stalled")
    assert {(each.user, len(each.mentions)) for each in team.posted()} == {("U3", 0)}
    assert "shadow mode" in (await team.ask("cancel train", "U3")).text


async def test_owners_are_found_by_pattern_or_by_an_admins_link_and_never_by_a_claim(team, slack):
    slack.users |= {"U4": "root@example.com", "U5": "dee@elsewhere.org"}
    people = {"users": {}, "email_pattern": "{user}@example.com"}
    await team.start(people)
    for number, user in enumerate(["bob", "root", "dee"]):
        await team.train(f"{user}-run", user, f"gpu{number}")
    assert "bob-run" in (await team.ask("me", "U2")).text
    assert "not linked" in (await team.ask("me", "U4")).text
    assert "not allowed" in (await team.ask("link dee <@U5|dee>", "U5")).text
    assert "Linked dee" in (await team.ask("link dee <@U5|dee>", "U3")).text

    await team.start(people)
    assert "dee-run" in (await team.ask("<@U5|someone else>")).text
    for _ in range(2):
        await team.hang(("gpu0", "bob-run"), ("gpu1", "root-run"), ("gpu2", "dee-run"))
    for run, pings in [("bob-run", {"U2"}), ("root-run", set()), ("dee-run", {"U5"})]:
        assert (await slack.wait_for(f"{run}.*stalled", visibility="channel")).pings == pings
