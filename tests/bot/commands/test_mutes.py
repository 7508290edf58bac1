"""An alert's buttons, pressed on a message that is out of date."""

from tests.support.processes import until


async def test_a_crash_loop_is_acknowledged_from_an_earlier_crashs_message(team, slack):
    async def crash(run):
        await team.train(run, name="train", started=team.time)
        team.time += 1
        await team.send("run_ended", run=run, outcome="failed")
        return await until(lambda: team.engine.alerts.get("failed", f"run {run}"))

    await team.start()
    await crash("first")
    message = await slack.wait_for("has failed", 60)
    latest = await crash("second")
    await (await slack.click(message, "Acknowledge", revision=0)).wait("Acknowledged", 60)
    assert (latest.crashes, latest.acknowledged_by) == (2, "ana")
