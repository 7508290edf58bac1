"""History, reports and the digest, through the Slack stand-in."""

import time

import pytest

from bot.app import Options, running
from tests.support.processes import until


async def fail_a_run(team, name="train"):
    team.time -= 600
    await team.train(name)
    for _ in range(10):
        team.time += 60
        await team.send("progress", run=name, step=int(team.time))
        await team.sample(runs=[name])
    await team.send("run_ended", run=name, outcome="failed", signal="SIGSEGV")
    await until(lambda: team.engine.cluster.runs[name].concluded)


async def test_anyone_can_read_and_share_history_and_its_text_mentions_nobody(team):
    await team.start()
    await fail_a_run(team, "<!here> @channel")
    reply = await team.ask("history <@U1|ana> 7d", user="U2")
    assert "1 ended run of ana" in reply.text and "killed: SIGSEGV" in reply.text
    shared = await team.click(reply, "Share", user="U2")
    assert (shared.visibility, shared.mentions) == ("channel", set())


@pytest.mark.heavy
async def test_a_reports_chart_is_sent_to_whoever_asked_and_not_again_on_sharing(team, slack):
    await team.start()
    await fail_a_run(team)
    reply = await team.ask("report 7d")
    assert "lost to failures      0.17" in reply.text
    assert "chart" not in (await team.click(reply, "Share")).text
    (sent,) = await until(lambda: slack.files, 60)
    assert (sent.message.visibility, sent.message.user) == ("dm", "U1")


@pytest.mark.heavy
async def test_the_digest_is_posted_once_with_its_chart_in_its_thread(team, slack):
    await team.start(report={"digest": time.strftime("%a %H:%M")})
    await fail_a_run(team)
    config = team.engine.config
    await team.stop()
    for _ in range(2):
        async with running(config, Options(sends_digest=True)) as team.bot:
            digest = await slack.wait_for("Weekly digest")
            (chart,) = await until(lambda: slack.files, 60)
            await team.delivered()
    assert (len(team.posted("Weekly digest")), chart.message.thread_ts) == (1, digest.ts)
