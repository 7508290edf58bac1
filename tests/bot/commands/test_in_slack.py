import re

import pytest

from tests.support.processes import until


@pytest.fixture
async def lab(team):
    await team.start({"gpus_command": "/gpus", "cancel_command": "/stop"})
    await team.train("my run")
    await team.train("guest", "bo", "gpu2")
    await team.sample("gpu10", gpus=4, name="NVIDIA GeForce RTX 4090")
    await team.delivered()
    return team


async def test_each_subcommand(lab):
    expected = {
        "": r"6 of 8 GPUs free.*gpu1 .*gpu2 .*gpu10 ",
        "FREE 2": r"^1 node with at least 2 free GPUs.*gpu10 · 4 free\nGPU 0,1,2,3",
        "free h100": r"^2 nodes",
        "free 4090": r"^1 node",
        "free 2 h100": r"^No node has 2 free h100 GPUs",
        "free a100": r"No GPU here is a `a100`",
        "<http://gpu2.lab.org|gpu2.lab.org>": r"1 of 2 GPUs free.*guest",
        "“My Run”": r"has run for 1h",
        "@bo": r"^1 run of bo",
        "<@U2|bob>": r"^1 run of bo",
        "me": r"^1 run of ana",
        "runs": r"^2 runs",
        "users": r"^2 users.*ana +1 +0 +1",
        "clashes": r"^0 open clash alerts",
        "log guest": r"not allowed",
        "usres": r"Did you mean `users`",
        "gpu22": r"Did you mean `gpu2`",
        "geust": r"Did you mean `guest`",
        "help": r"/gpus notify N.*`/stop` RUN",
    }
    for typed, pattern in expected.items():
        reply = await lab.ask(typed)
        assert reply.visibility == "ephemeral"
        assert re.search(pattern, reply.text, re.DOTALL), (typed, reply.text)
        tables = re.findall(r"```\n(.*?)\n```", reply.text, re.DOTALL)
        assert all(len(line) <= 36 for table in tables for line in table.splitlines()), typed


async def test_a_reply_is_private_until_shared(lab):
    shared = await lab.click(await lab.ask("runs"), "Share")
    assert shared.visibility == "channel" and "Shared by ana" in shared.text


async def test_usage_counts_held_and_idle_hours_and_outlasts_a_restart(lab):
    for minute in range(90):
        lab.time += 60
        await lab.send("progress", run="my run", step=minute + 2)
        await lab.sample("gpu1", ["my run"], util=90 if minute < 59 else 0)
    await lab.delivered()
    await lab.start()
    assert re.search(r"ana +1\.5 +0\.5", (await lab.ask("usage 7d")).text)


async def test_notify_sends_one_direct_message_when_enough_are_free(lab, slack):
    await lab.ask("notify 2 H100")
    await lab.delivered()
    assert lab.posted() == []
    await lab.send("run_ended", "gpu2", run="guest")
    for _ in range(4):  # the GPU stays free for longer than `claims.free_after`
        await lab.sample("gpu2")
        lab.time += 40
    assert (await slack.wait_for("2 GPUs free on gpu2")).user == "U1"
    assert lab.engine.board.wishes == []


async def test_replies_stay_useful_and_within_limits_at_2000_nodes(team):
    await team.start()
    for number in range(2000):
        await team.send("run", f"n{number}", run=f"r{number}", user=f"user{number % 300}")
        await team.sample(f"n{number}", [f"r{number}"] * (8 if number != 1234 else 1), gpus=8)
    await until(lambda: "r1999" in team.engine.cluster.runs, 120)
    await team.delivered()
    overview = (await team.ask("")).text
    assert "7 of 16,000 GPUs free, on 2,000 nodes" in overview and "n1234" in overview
    assert "n1234" in (await team.ask("free 4")).text
    assert "1,960 more" in (await team.ask("runs")).text
    assert "260 more" in (await team.ask("users")).text
