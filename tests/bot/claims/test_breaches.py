"""The message about someone else's run on a claimed GPU."""

from bot.commands.base import Caller

UNLINKED = Caller("dee", person="U9")


async def test_one_run_on_several_claims_and_nodes_is_one_message_across_a_crash(lab):
    lab.nodes.append("gpu2")
    lab.play(0.2)
    for gpus in ("gpu1 0-1", "gpu1 2", "gpu2 0"):
        await lab.ask(f"claim {gpus} 8h deadline")
    lab.start(user="bo", gpus=[0, 1, 2, 3], group="ring")
    lab.start(user="bo", node="gpu2", group="ring")
    lab.play(0.5)
    lab.crash()
    lab.play(1)
    (notice,) = lab.notices
    assert notice.card.title.endswith("is on gpu1 GPU 0,1,2, gpu2 GPU 0, which ana has claimed")
    assert (notice.audience, notice.card.mention, notice.members) == ("channel", ("bo",), ("U1",))


async def test_a_loop_is_one_message_and_keeps_the_claim_from_counting_as_unused(lab):
    await lab.ask("claim gpu1 0 8h")
    for number in range(12):
        run = lab.start(f"trial{number}", user="bo")
        lab.play(0.5)
        lab.end(run)
        lab.play(0.5)
        if number == 5:
            await lab.ask("claim gpu1 0 9h")
    assert len(lab.notices) == 1

    own = lab.start()
    lab.play(61)
    lab.end(own)
    lab.start("later", user="bo")
    lab.start("another", user="eve")
    lab.play(0.2)
    assert [notice.card.mention for notice in lab.notices] == [("bo",), ("bo",), ("eve",)]


async def test_runs_that_may_be_the_holders_or_are_ignored_are_not_reported(lab):
    await lab.ask("claim gpu1 0-3 8h")
    for index, user in enumerate(["ana", "root", "gdm", None]):
        lab.start(f"run{index}", user=user, gpus=[index])
    lab.play(1)
    assert lab.notices == []


async def test_the_context_that_a_starting_rank_leaves_on_gpu_0_is_not_reported(lab):
    await lab.ask("claim gpu1 0 8h")
    for own_mib in (400, 500, 20_000):
        lab.now += 10
        rank = {"pid": 7, "run": "ddp", "user": "bo"}
        gpus = [
            {"index": n, "uuid": f"GPU-gpu1-{n}", "processes": [rank | {"mem_mib": mib}]}
            for n, mib in enumerate((400, own_mib))
        ]
        lab.send("gpu", gpus=gpus)
        lab.keep(lab.engine.tick(lab.now))
    assert lab.notices == []

    small = [{"pid": 8, "run": "tiny", "user": "eve", "mem_mib": 900}]
    lab.send(
        "gpu", gpus=[{"index": n, "uuid": f"GPU-gpu1-{n}", "processes": small} for n in range(4)]
    )
    lab.keep(lab.engine.tick(lab.now))
    assert [notice.card.mention for notice in lab.notices] == [("eve",)]


async def test_a_holder_with_no_account_hears_only_of_other_members_accounts(lab):
    assert "not linked" in await lab.ask("claim gpu1 0-2 8h", UNLINKED)
    lab.engine.link_account("dee2", "U9")
    for index, user in enumerate(["dee", "dee2", "bo"]):
        lab.start(user, user=user, gpus=[index])
    lab.play(1)
    assert [(n.card.mention, n.members) for n in lab.notices] == [(("bo",), ("U9",))]
