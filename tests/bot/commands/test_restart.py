"""`/gpus restart` and its buttons, against a scripted collector."""

import pytest

from bot.cancel.record import AuditEntry
from bot.terminal.text import as_text
from tests.support.scripted_site import ADMIN, BO, Site


def labels(card):
    return [button.label for button in card.buttons]


async def test_the_offer_says_what_is_lost_and_what_is_run_and_stops_nothing():
    site = Site().trained(on_sigterm="saves").hang()
    offer = (await site.press(site.card("stalled"), "Restart…")).card
    assert labels(offer) == ["Restart now", "Save and restart"]
    text = as_text(offer)
    assert "/out/checkpoint-900 (step 900)" in text
    assert "300 steps" in text
    assert "python t.py --resume" in text
    site.wait(1)
    assert site.sent == []


async def test_a_run_that_dies_of_sigterm_is_not_offered_a_save():
    site = Site().trained(on_sigterm="dies")
    assert labels((await site.type("restart train", ADMIN)).card) == ["Restart now"]


async def test_a_stranger_gets_no_buttons_and_cannot_use_the_owners():
    site = Site().trained().hang()
    offer = (await site.type("restart train")).card
    for reply in (await site.type("restart train", BO), await site.press(offer, "Restart now", BO)):
        assert reply.failed
        assert "not allowed" in reply.card.title
        assert reply.card.buttons == ()
    site.wait(1)
    assert site.sent == []
    refusals = [c for _, c in site.changes if isinstance(c, AuditEntry) and c.who == "bo"]
    assert len(refusals) == 2


@pytest.mark.parametrize(
    ("settings", "described", "answers", "reason"),
    [
        ({}, {"interactive": True}, {}, "notebook"),
        ({"alerts": {"shadow": True}}, {}, {}, "shadow mode"),
        ({"cancel": {"allow_restart": False}}, {}, {}, "cancel.allow_restart"),
        ({}, {}, {"plan_restart": {"refusal": "set GPUWARD_RESUMES=1"}}, "GPUWARD_RESUMES=1"),
        ({}, {"on_sigterm": "dies"}, {"plan_restart": {"plan": {}}}, "no complete checkpoint"),
        ({}, {"job": "7"}, {"check": {"refusal": "it has --no-requeue"}}, "--no-requeue"),
    ],
)
async def test_a_refusal_gives_its_reason(settings, described, answers, reason):
    site = Site(settings, answers).trained(**described)
    reply = await site.type("restart train")
    assert reply.failed
    assert reason in reply.card.title
    assert reply.card.buttons == ()


async def test_a_run_on_several_nodes_with_no_scheduler_is_refused():
    site = Site().trained(group="rdzv")
    site.engine.cluster.node("gpu2", site.now).source = "collector"
    site.start(node="gpu2", group="rdzv")
    assert "several nodes" in (await site.type("restart train")).card.title


async def test_a_run_without_a_checkpoint_may_only_save_first():
    site = Site(answers={"plan_restart": {"plan": {}}}).trained(on_sigterm="saves")
    assert labels((await site.type("restart train")).card) == ["Save and restart"]


async def test_a_second_click_and_an_old_button_start_nothing():
    site = Site().trained().hang()
    offer = (await site.type("restart train")).card
    first = await site.press(offer, "Restart now")
    assert (await site.press(offer, "Restart now")).cancel == first.cancel
    site.wait(2)
    assert "already been restarted" in (await site.press(offer, "Restart now")).card.title
    assert site.sent.count("start_again") == 1


async def test_a_failed_run_can_be_restarted_for_a_day_but_its_alert_lasts_an_hour():
    site = Site().trained().crash()
    alert = site.card("has failed")
    site.now += 23 * 3600
    site.wait(2)
    assert list(site.engine.alerts) == []
    assert labels((await site.press(alert, "Restart…")).card) == ["Restart now"]
    site.now += 3600
    site.wait(2)
    assert (await site.press(alert, "Restart…")).failed


async def test_a_finished_run_is_not_restarted():
    site = Site().trained()
    site.end(site.run, "finished")
    assert "has finished" in (await site.type("restart train")).card.title


async def test_a_run_that_vanished_can_be_restarted():
    site = Site().trained()
    site.end(site.run, "unknown")
    assert labels((await site.type("restart train")).card) == ["Restart now"]


async def test_a_job_can_avoid_its_node():
    site = Site().trained(job="7").hang()
    await site.press((await site.type("restart 7")).card, "Restart, avoiding gpu1")
    site.wait(3)
    assert {tuple(each.avoid) for each in site.requests if each.type == "requeue_job"} == {
        ("gpu1",)
    }
    assert "avoiding gpu1" in site.text
