"""Making, renewing and releasing claims."""

import pytest

from bot.commands.base import Caller
from bot.commands.json_views import list_claims, list_gpus
from bot.text.cards import Button

ANA = Caller("ana", frozenset({"ana"}), person="U1")
BO = Caller("bo", frozenset({"bo"}), person="U2")
ADMIN = Caller("cy", admin=True, person="U3")


def claimed(lab):
    return [(each["holder"], each["node"], each["gpus"]) for each in list_claims(lab.engine)]


async def test_what_people_type(lab):
    for typed, gpus, minutes, note in [
        ("gpu1 2 8h", [2], 480, ""),
        ("GPU1.lab.org 0-3 8h the big sweep", [0, 1, 2, 3], 480, "the big sweep"),
        ("gpu1 GPU 0, 2–3 for 2 hours", [0, 2, 3], 120, ""),
        ("gpu1:1,3 1h30m", [1, 3], 90, ""),
        ("gpu1 0 1 1h 30m 2 seeds", [0, 1], 90, "2 seeds"),
        ("gpu1 all 2D 350M model", [0, 1, 2, 3], 2880, "350M model"),
        ("gpu1 GPU-gpu1-3 0.5h, \x1b[31meval", [3], 30, "eval"),
        ("1-2 8h", [1, 2], 480, ""),
        ("0 8h", [0], 480, ""),
        ("2 8h", [0, 1], 480, ""),
        ("2 h100 8h", [0, 1], 480, ""),
        ("3xH100 GPUs 8h", [0, 1, 2], 480, ""),
        ("2 on gpu1 8h", [0, 1], 480, ""),
        ("h100 45 min", [0], 45, ""),
    ]:
        reply = await lab.ask(f"claim {typed}")
        assert f"CUDA_VISIBLE_DEVICES={','.join(map(str, gpus))}" in reply, (typed, reply)
        (made,) = list_claims(lab.engine)
        assert (made["gpus"], made["until"] - lab.now, made["note"]) == (gpus, minutes * 60, note)
        await lab.ask("release")


async def test_a_refusal_names_the_cause_and_claims_nothing(lab):
    lab.nodes.append("gpu2")
    lab.start(user="bo", gpus=[1])
    lab.play(0.5)
    lab.engine.cluster.nodes["gpu1"].gpus[3].remap = "failed"
    for typed, cause in [
        ("", "for how long"),
        ("gpu1 0", "for how long"),
        ("gpu1 0 8", "for how long"),
        ("8h", "Say which GPUs"),
        ("gpu1 8h", "Say which GPUs of gpu1"),
        ("gpu1 0 0h", "from 1s to 7d"),
        ("gpu1 0 8d", "from 1s to 7d"),
        ("gpu1 2-4 8h", "no GPU `2-4`"),
        ("gpu1 -1 8h", "no GPU `-1`"),
        ("gpu22 0 8h", "Did you mean `gpu2`"),
        ("0,2 8h", "Name the node"),
        ("2 a100 8h", "No GPU here is a `a100`"),
        ("3 on gpu1 8h", "gpu1 does not have 3 free GPUs"),
        ("5 8h", "1 to 4 GPUs"),
        ("gpu1 0-1 8h", "gpu1 GPU 1 is in use by bo's run train"),
        ("gpu1 3 8h", "gpu1 GPU 3 is faulty"),
    ]:
        assert cause in await lab.ask(f"claim {typed}"), typed
    await lab.ask("drain gpu2 its fan", ADMIN)
    assert "takes no new work" in await lab.ask("claim gpu2 0 8h")
    assert "`/gpus notify 3` tells you" in await lab.ask("claim 3 8h")
    lab.queue()
    for typed in ("gpu1 0 8h", "1 8h"):
        assert "A scheduler allocates" in await lab.ask(f"claim {typed}")
    assert claimed(lab) == []


async def test_a_claimed_gpu_is_free_in_no_view_even_after_a_crash(lab):
    lab.start(gpus=[0])
    lab.play(0.5)
    assert "may not be yours" not in await lab.ask("claim gpu1 0-2 8h")
    lab.crash()
    await lab.ask("notify 2", BO)
    lab.play(2)
    assert lab.statuses == ["busy", "claimed", "claimed", "free"]
    holders = [gpu["claim"] and gpu["claim"]["holder"] for gpu in list_gpus(lab.engine)]
    assert holders == ["ana", "ana", "ana", None]
    overview = await lab.ask("", BO)
    assert "1 of 4 GPUs free" in overview and "claimed by ana" in overview
    assert "No node has" in await lab.ask("free 2", BO)
    assert "gpu1 GPU 0,1,2 is claimed by ana" in await lab.ask("claim gpu1 2-3 1h", BO)
    assert (await lab.minutes("ana"))["granted_unused"] == pytest.approx(4, abs=0.5)
    assert "free on gpu1" not in lab.text

    await lab.ask("release gpu1 2")
    lab.play(0.2)
    assert "2 GPUs free on gpu1: 2,3" in lab.text


async def test_any_two_avoids_gpus_between_runs_and_keeps_empty_nodes_whole(lab):
    lab.nodes += ["gpu2", "gpu3"]
    loop = lab.start(user="bo", gpus=[0, 1, 2])
    lab.start(user="bo", node="gpu3")
    lab.play(0.5)
    lab.end(loop)
    lab.play(0.5)
    replies = [await lab.ask("claim 2 8h") for _ in range(4)]
    assert [reply.split(" until")[0].removeprefix("Claimed ") for reply in replies] == [
        "gpu3 GPU 1,2",
        "gpu2 GPU 0,1",
        "gpu2 GPU 2,3",
        "gpu1 GPU 0,3",
    ]
    assert ["only just left gpu1 GPU 0," in reply for reply in replies] == [False] * 3 + [True]


async def test_claiming_again_renews_from_the_chat_or_a_terminal(lab):
    await lab.ask("claim gpu1 0-1 1h sweep")
    assert "Renewed" in await lab.ask("claim gpu1 1 4h", Caller("ana", frozenset({"ana"})))
    found = [(c["gpus"], c["until"] - lab.now, c["note"]) for c in list_claims(lab.engine)]
    assert found == [([0], 3600, "sweep"), ([1], 4 * 3600, "sweep")]
    assert "Released gpu1 GPU 0, gpu1 GPU 1" in await lab.ask("release")


async def test_only_the_holder_or_an_admin_who_names_it_releases_a_claim(lab):
    await lab.ask("claim gpu1 0-1 8h")
    await lab.ask("claim gpu1 2 8h", BO)
    extend, release = (await lab.commands.run("gpus", "claims", ANA)).card.items[0].buttons
    assert "not allowed" in await lab.ask("release gpu1 0", BO)
    assert "not allowed" in await lab.click(release, BO)
    assert "not allowed" in await lab.click(extend, ADMIN)
    assert "no longer does anything" in await lab.click(Button("", extend.action, "x"))
    assert "has no claim" in await lab.ask("release", ADMIN)
    assert "Released gpu1 GPU 2" in await lab.ask("release gpu1", BO)

    await lab.ask("release gpu1 1", ADMIN)
    assert claimed(lab) == [("ana", "gpu1", [0])]
    assert lab.titles == ["ana's claim on gpu1 GPU 1 was released by cy (Slack U3)"]
    assert "released ana's claim on gpu1 GPU 1" in await lab.ask("audit")
    assert "Released" in await lab.click(release)
    assert "has ended" in await lab.click(release)


async def test_a_claim_follows_its_gpu_when_the_driver_renumbers(lab):
    await lab.ask("claim gpu1 2 8h")
    left = [{"index": n, "uuid": f"GPU-gpu1-{n + 1}", "processes": []} for n in range(3)]
    lab.send("gpu", gpus=left)
    (made,) = list_claims(lab.engine)
    assert (made["gpus"], made["cuda_visible_devices"]) == ([1], "GPU-gpu1-2")

    lab.send("gpu", gpus=[{"index": 0, "uuid": "GPU-of-a-new-machine", "processes": []}])
    lab.keep(lab.engine.tick(lab.now))
    assert lab.titles == ["ana's claim on gpu1 has ended, because its GPUs are gone"]
