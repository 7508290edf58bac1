"""Many alerts of one rule are grouped into one message."""

import pytest

from bot.alerts.alert import AlertChange
from tests.support.processes import until
from tests.support.timeline import Timeline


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


async def test_a_storm_of_stalls_notifies_every_owner(team, slack):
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


async def test_an_owner_acknowledges_their_part_of_a_storm_and_an_admin_all_of_it(team, slack):
    await team.start(alerts={"storm_size": 3})
    pairs = [(f"n{number}", f"run{number}") for number in range(4)]
    for number, (node, run) in enumerate(pairs):
        await team.train(run, "ana" if number else "cy", node)
    await team.hang(*pairs)
    summary = await slack.wait_for("4 runs have stalled", 15)
    assert "not allowed" in (await team.click(summary, "Acknowledge", "U2")).text
    assert "3 of 4 alerts" in (await team.click(summary, "Acknowledge", "U1")).text
    assert "4 of 4 alerts" in (await team.click(summary, "Acknowledge", "U3")).text
    assert all(alert.acknowledged_by for alert in team.engine.alerts)


def test_a_storm_escalates_once_while_its_runs_end_one_by_one():
    line = Timeline({"alerts": {"escalate": ["stall"], "storm_size": 3}})
    runs = [line.start(f"run{n}", node=f"gpu{n}") for n in range(4)]
    line.play(20)
    for run in runs:
        run.hang()
    line.play(25)
    for run in runs:
        line.end(run)
        line.play(1)
    alerts = (change.alert for _, change in line.changes if isinstance(change, AlertChange))
    assert len({alert.id for alert in alerts if alert.escalated}) == 1
