"""Watchers and deputies: what they hear of, what they may do, and when that ends."""

import re

import pytest

from bot.cancel.record import AuditEntry
from tests.support.jobs import job, polling
from tests.support.people_site import ADMIN, ANA, BO, GUEST, PeopleSite
from tests.support.policy import AUTO


@pytest.fixture
def site():
    return PeopleSite().trained()


async def allowed(site, caller, run="train"):
    """The commands on the run that are not refused for want of rights."""
    commands = ("log", "cancel", "restart", "mute", "unmute")
    replies = {each: await site.type(f"{each} {run}", caller) for each in commands}
    return [each for each, reply in replies.items() if "not allowed" not in reply.card.title]


async def test_a_watcher_is_told_hears_of_the_run_and_gains_no_rights(site):
    await site.do("watch train @U4")
    assert "direct: ana has made you a watcher of ana's run train" in site.heard(GUEST)
    site.reload()
    site.hang()
    assert site.heard(GUEST) == site.heard(ANA) != ""
    assert await allowed(site, GUEST) == []
    assert (await site.press(site.card("stalled"), "Acknowledge", GUEST)).failed
    site.run.resume()
    site.wait(2)
    site.end(site.run, "finished")
    assert re.fullmatch("direct: .*has finished.*", site.heard(GUEST))
    site.wait(6)
    assert site.engine.board.followers == []


async def test_a_watcher_hears_of_no_other_run_and_can_leave(site):
    await site.do("watch train bo")
    watched = site.run
    site.trained(name="other", gpus=(1,)).crash()
    await site.press(site.card("made you a watcher"), "Stop watching", BO)
    site.run = watched
    site.hang()
    assert re.fullmatch("direct: ana has made you a watcher.*", site.heard(BO))


async def test_a_watcher_hears_that_the_owner_has_cancelled_the_run(site):
    await site.do("watch train @U2")
    await site.press(await site.do("cancel train"), "Cancel now", ANA)
    assert "mention: Stopping train" in site.heard(BO)


async def test_a_watcher_hears_once_of_a_run_in_a_storm():
    site = PeopleSite()
    runs = [site.start(f"run{n}", node=f"node{n}") for n in range(14)]
    site.wait(20)
    await site.do("watch run13 @U2")
    site.heard(BO)
    for run in runs[:-1]:
        run.hang()
    site.wait(0.5)
    runs[-1].hang()
    site.wait(6)
    assert re.fullmatch("direct: 14 runs.*", site.heard(BO))


async def test_a_storms_reply_to_a_further_owner_reaches_nobody_else():
    site = PeopleSite()
    runs = [site.start(f"run{n}", node=f"node{n}") for n in range(10)]
    late = site.start("late", "bo")
    site.wait(20)
    await site.do("settings dm")
    for run in runs:
        run.hang()
    site.wait(0.5)
    late.hang()
    site.wait(6)
    assert "affects you" in site.heard(BO) and "affects you" not in site.heard(ANA)


async def test_a_direct_reply_says_which_alert_it_is_about(site):
    await site.do("settings dm")
    site.hang().run.resume()
    site.wait(2)
    *_, (_, way, reply) = site.pings
    assert (way, reply.title) == ("direct", "It is making progress again.")
    assert "ana's run train" in reply.summary


async def test_a_deputy_acts_under_their_own_name_until_the_time_is_over(site):
    await site.do("handover train to @U2 for 30m")
    assert "made you a deputy" in site.heard(BO)
    site.reload()
    site.hang()
    assert "stalled" in site.heard(BO)
    await site.press(site.card("stalled"), "Acknowledge", BO)
    assert "Acknowledged by bo." in site.card("stalled").lines
    assert len(await allowed(site, BO)) == 5
    assert "train" in str((await site.do("cancel", BO)).table)
    for typed in ("handover train @U4", "watch train @U4"):
        assert "not allowed" in (await site.type(typed, BO)).card.title
    prompt = await site.do("cancel train", BO)
    site.wait(27)
    assert "has ended" in site.heard(BO) and "has ended" in site.heard(ANA)
    assert (await site.press(prompt, "Cancel now", BO)).failed
    assert await allowed(site, BO) == [] and site.engine.board.followers == []


async def test_a_handover_survives_a_restart_of_the_run(site):
    await site.do("handover train @U4")
    await site.do("settings quiet 22-10 Berlin", GUEST)
    await site.do("settings quiet 22-10")
    site.heard(GUEST)
    site.hang()
    await site.press(await site.do("restart train", GUEST), "Restart now", GUEST)
    site.wait(1)
    new = site.successor().id
    assert re.fullmatch("mention: .*has resumed.*", site.heard(GUEST)) and site.heard(ANA) == ""
    entries = [c for _, c in site.changes if isinstance(c, AuditEntry) and "Restart" in c.what]
    assert [(each.who, each.owner) for each in entries] == [("di (Slack U4)", "ana")]
    site.reload()
    assert len(await allowed(site, GUEST, new)) == 5
    await site.do(f"handover {new} off")
    assert await allowed(site, GUEST, new) == await allowed(site, GUEST, "gpu1-train") == []


async def test_a_handover_waits_for_a_requeued_job():
    site = PeopleSite()
    run = site.start(job="7")
    site.play(5, polling(site, job()))
    await site.do("handover 7 @U2")
    site.end(run)
    site.play(70, polling(site, job(state="pending")))
    site.start("again", job="7", command="python train.py")
    site.start("sibling", job="7", gpus=(1,))
    site.play(1, polling(site, job()))
    assert "log" in await allowed(site, BO, "again")
    assert await allowed(site, BO, "sibling") == []
    site.engine.cluster.nodes["head"].source = "collector"
    assert "not allowed" in (await site.type("cancel job 7", BO)).card.title


async def test_a_new_run_with_a_finished_runs_id_has_no_deputy(site):
    await site.do("handover train @U2")
    site.end(site.run, "finished")
    site.wait(1)
    site.launch()
    site.wait(1)
    assert await allowed(site, BO) == []


async def test_all_covers_later_runs_and_no_one_elses():
    site = PeopleSite(AUTO)
    await site.do("handover all @U4 2 weeks")
    await site.do("settings off all", GUEST)
    assert "for 14d" in site.heard(GUEST)
    site.start("theirs", user="bo", gpus=(1,))
    site.trained().hang()
    assert re.fullmatch("mention: .*will be cancelled.*", site.heard(GUEST))
    await site.press(site.card("will be cancelled"), "Keep it running", GUEST)
    assert site.card("was called off")
    assert await allowed(site, GUEST, "theirs") == []
    await site.do("handover take back all")
    assert "no longer a deputy of all of ana's runs" in site.heard(GUEST)
    assert await allowed(site, GUEST) == []


async def test_a_new_deputy_replaces_the_old_and_an_admin_tells_the_owner(site):
    first = await site.do("handover train @U2")
    await site.do("handover train @U4", ADMIN)
    assert "no longer" in site.heard(BO) and "has made Slack member U4 a deputy" in site.heard(ANA)
    assert await allowed(site, BO) == []
    assert "already ended" in (await site.press(first, "Take it back", ANA)).card.title
    (item,) = (await site.do("handover")).items
    assert (await site.press(item, "Take it back", BO)).failed
    assert (await site.type("handover off", ADMIN)).failed
    assert not (await site.press(item, "Take it back", ANA)).failed


async def test_an_admin_hands_over_all_of_someones_runs(site):
    await site.do("handover all ana @U2", ADMIN)
    assert "log" in await allowed(site, BO)


@pytest.mark.parametrize(
    ("typed", "caller", "words"),
    [
        ("watch train", BO, "not allowed"),
        ("handover train @U2", BO, "not allowed"),
        ("handover all ana @U2", BO, "not allowed"),
        ("handover all @U2", GUEST, "not linked"),
        ("watch train", ANA, "already hears"),
        ("watch trian @U2", ANA, "Did you mean `train`"),
        ("watch train @here", ANA, "pick one person"),
        ("watch train bob", ANA, "pick one person"),
        ("handover train", ANA, "pick one person"),
        ("handover @U2 3d", ANA, "Name a run"),
        ("handover train @U2 3", ANA, "not a duration"),
        ("handover train @U2 100d", ANA, "up to 90d"),
        ("unwatch train @U2", ANA, "no such watcher"),
    ],
)
async def test_a_refusal_changes_nothing(typed, caller, words):
    site = PeopleSite()
    site.launch()
    reply = await site.type(typed, caller)
    assert reply.failed and words in reply.card.title
    assert site.changes == []
