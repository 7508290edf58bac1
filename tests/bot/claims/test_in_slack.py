import asyncio

from tests.support.processes import until


async def test_two_people_claim_at_once_and_a_run_lands_on_a_claim(team, slack):
    slack.users["U9"] = "guest@example.com"  # a member with no Unix account
    await team.start()
    await team.sample(gpus=2)
    await until(lambda: team.engine.cluster.nodes)
    people = ("U1", "U9")
    replies = await asyncio.gather(*(team.ask("claim 2 8h <!channel>", each) for each in people))
    won = ["Claimed gpu1 GPU 0,1" in reply.text for reply in replies]
    assert sorted(won) == [False, True]

    await team.click(replies[won.index(True)], "Release", people[won.index(True)])
    await team.ask("claim gpu1 0 8h <!channel>", "U9")
    await team.train("guest", "bo")
    message = await slack.wait_for("has claimed")
    assert (message.visibility, message.pings) == ("channel", {"U2", "U9"})
