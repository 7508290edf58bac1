import pytest

from tests.support.processes import until


async def recover(team, step):
    await team.send("progress", run="train", step=step)
    await team.sample("gpu1", ["train"])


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


async def test_an_array_jobs_failures_are_one_thread(team, slack):
    await team.start()
    for task in range(30):
        await team.train(f"task{task}", job=f"77_{task}")
        await team.send("run_ended", run=f"task{task}", outcome="failed")
    (first,) = await until(lambda: team.posted("failed"))
    summary = await slack.wait_for("29 more", 15, thread_ts=first.ts)
    assert "(77_29)" in summary.text
    assert team.posted() == [first] and len(slack.messages) == 2


@pytest.mark.heavy
async def test_200_lost_nodes_are_one_summary_and_commands_still_answer(team, slack):
    await team.start(rules={"node_down": {"after": 2}})
    nodes = [f"n{number}" for number in range(200)]
    for node in nodes:
        await team.sample(node)
    summary = await slack.wait_for("200 nodes are down", 15)
    assert (summary.channel, summary.pings) == ("C3", {"U3"})
    assert "200 node_down" in (await team.ask("")).text

    async def all_back():
        for node in nodes:
            await team.sample(node)
        return "Resolved: 200 nodes" in summary.text

    await until(all_back)
    assert team.posted() == [summary]
    assert not [call for call in slack.calls if call[2] != "ok"]


async def test_a_storm_of_stalls_tells_every_owner(team, slack):
    await team.start()
    pairs = [(f"n{number}", f"run{number}") for number in range(100)]
    for number, (node, run) in enumerate(pairs):
        await team.send("run", node, run=run, user="bo" if number == 99 else "ana")
        await team.send("progress", node, run=run, step=1)
    await team.hang(*pairs[:50])
    summary = await slack.wait_for("50 runs have stalled")
    await team.hang(*pairs[50:], seconds=0)
    assert (await slack.wait_for("affects you too", 15, thread_ts=summary.ts)).pings == {"U2"}
    assert "100 runs have stalled" in summary.text
    assert team.posted() == [summary]
