"""Who is notified of an alert and when: routing, escalation, mutes and recurrences."""

import pytest

from tests.support.processes import until


async def recover(team, step):
    await team.send("progress", run="train", step=step)
    await team.sample("gpu1", ["train"])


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


async def test_shadow_mode_notifies_one_admin_and_cancels_nothing(team, slack):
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


async def test_a_mute_holds_new_alerts_but_not_a_recovery_and_outlasts_a_restart(team, slack):
    await team.start()
    await team.train()
    await team.hang()
    stall = await slack.wait_for("stalled")
    assert "not allowed" in (await team.ask("mute train 2h", "U2")).text
    assert "not a duration" in (await team.ask("mute train 2")).text
    assert "Did you mean `stall`" in (await team.ask("mute stal 2h")).text
    assert "Muted node gpu1" in (await team.ask("MUTE <http://GPU1.lab|GPU1.lab> 2h", "U3")).text
    await recover(team, 2)
    await until(lambda: "Resolved" in stall.text)

    await team.start()
    await team.train("second", "bo")
    await team.hang(("gpu1", "second"))
    await team.delivered()
    assert team.posted() == [stall]
    assert "muted" in (await team.ask("alerts")).text
    assert "no mute" in (await team.ask("unmute gpu1")).text
    await team.ask("unmute gpu1", "U3")
    assert (await slack.wait_for("run second.*stalled", visibility="channel")).pings == {"U2"}


async def test_someone_who_is_no_admin_mutes_a_rule_only_for_their_own_runs(team, slack):
    await team.start()
    await team.train()
    await team.train("other", "bo", "gpu2")
    assert "for your own runs" in (await team.ask("mute stall 1h")).text
    await team.hang(("gpu1", "train"), ("gpu2", "other"))
    await team.delivered()
    assert [each.pings for each in team.posted()] == [{"U2"}]


async def test_a_snooze_ends_with_a_reminder_and_normal_teaches_the_limit(team, slack):
    await team.start(alerts={"snooze": 1})
    await team.train()
    await team.hang()
    stall = await slack.wait_for("stalled")
    await team.click(stall, "Snooze")
    assert (await slack.wait_for("snooze is over", thread_ts=stall.ts)).pings == {"U1"}
    await team.click(stall, "This is normal")
    await until(lambda: "ana says that this is normal" in stall.text)
    await team.hang()
    await team.delivered()
    assert "Resolved" in stall.text
    await team.hang()
    await slack.wait_for("happened again", thread_ts=stall.ts)


async def test_a_flapping_alert_stays_one_thread_and_goes_quiet(team, slack):
    await team.start()
    await team.train()
    for step in range(2, 9):
        await team.hang()
        await until(lambda: list(team.engine.alerts))
        await recover(team, step)
        await until(lambda: not list(team.engine.alerts))
    await team.delivered()
    (stall,) = team.posted()
    replies = [each.text for each in slack.messages if each.thread_ts and each.revisions[0].content]
    assert len(replies) <= 7 and any("coming and going" in each for each in replies)
    assert "Resolved" in stall.text
