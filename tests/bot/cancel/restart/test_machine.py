"""A restart's stages, against a scripted collector."""

import pytest

from tests.support.scripted_site import Site, verdict

BARE = ["plan_restart", "prepare", "end", "start_again", "check_resume"]
JOB = ["plan_restart", "check", "prepare", "end", "hold", "end", "start_again", "release"]
SILENT = {"failure": "no answer"}


async def restarting(site, label="Restart now"):
    await site.press((await site.type("restart train")).card, label)
    return site


async def test_a_hung_run_is_stopped_then_started_and_its_thread_says_resumed():
    site = await restarting(Site().trained().hang())
    site.wait(2)
    assert site.sent == BARE
    threads = {each.thread for each in site.messages if "has resumed" in each.card.title}
    stall = next(each for each in site.messages if "stalled" in each.card.title)
    assert stall.key in threads
    assert "step 905" in site.text
    assert "It repeats at least 300 steps" in site.text
    assert "The run was stopped for a restart" in site.text
    assert site.alerts == ["stall fired", "stall resolved"]


async def test_nothing_says_resumed_before_the_verdict():
    site = await restarting(Site(answers={"check_resume": verdict(None)}).trained().hang())
    site.wait(5)
    assert site.sent == BARE
    assert "resumed" not in site.text


async def test_a_run_that_has_died_since_its_verdict_is_no_success():
    site = Site(answers={"check_resume": verdict("resumed", has_ended=True)}).trained().hang()
    await restarting(site)
    site.wait(2)
    assert site.card("resumed, but has ended since").tone == "trouble"


async def test_the_owner_is_told_of_a_new_run_that_takes_no_step():
    site = await restarting(Site(answers={"check_resume": verdict(None)}).trained().hang())
    site.wait(7)
    assert site.card("still waiting").mention == ("ana",)


async def test_a_cancel_of_the_new_run_is_no_failure_of_the_restart():
    site = await restarting(Site(answers={"check_resume": verdict(None)}).trained().hang())
    site.wait(2)
    await site.press((await site.type(f"cancel {site.successor().id}")).card, "Cancel now")
    site.wait(1)
    site.answers["check_resume"] = verdict("exited", error="killed by SIGKILL")
    site.wait(1)
    assert site.card("started again, and then stopped").tone == "info"


async def test_a_job_is_held_while_its_checkpoints_are_put_in_order():
    site = await restarting(Site().trained(job="7").hang())
    site.wait(3)
    assert site.sent == [*JOB, "check_resume"]
    assert "Job 7 was requeued" in site.text


async def test_a_failed_run_is_only_started_and_stays_failed():
    site = Site().trained().crash()
    old = site.engine.cluster.runs[site.run.id]
    await restarting(site)
    site.wait(1)
    assert site.sent == ["plan_restart", "start_again", "check_resume"]
    new = site.engine.cluster.runs[site.successor().id]
    assert (old.outcome, new.restarts) == ("failed", 1)
    assert site.alerts == ["failed fired", "failed resolved"]


async def test_a_verified_save_is_the_one_to_resume_from():
    saved = {"path": "/out/checkpoint-1200", "step": 1200}
    status = {"status": {"ranks_alive": 0, "processes_alive": 0, "saved": saved}}
    site = Site(answers={"verify": status, "end": status}).trained(on_sigterm="saves")
    await restarting(site, "Save and restart")
    site.wait(3)
    assert site.sent[:4] == ["plan_restart", "prepare", "signal", "verify"]
    assert {r.checkpoint for r in site.requests if r.type == "start_again"} == {saved["path"]}


async def test_a_change_since_the_offer_is_refused_before_anything_stops():
    site = await restarting(Site().trained().hang())
    site.answers["plan_restart"] = {"refusal": "its folder is gone"}
    site.wait(2)
    assert site.sent == ["plan_restart"]
    assert "its folder is gone" in site.text


@pytest.mark.parametrize(("label", "starts"), [("Start it anyway", 1), ("Call it off", 0)])
async def test_it_waits_for_a_gpu_that_someone_has_taken(label, starts):
    site = Site().trained().crash()
    site.start("other", user="bo")
    site.wait(1)
    await restarting(site)
    site.wait(2)
    assert site.sent == ["plan_restart"]
    assert "in use by bo's run other" in site.text
    assert site.card("still waiting").mention == ("ana",)
    await site.press(site.card("Restarting"), label)
    site.wait(1)
    assert site.sent.count("start_again") == starts


@pytest.mark.parametrize(
    ("described", "answers", "title"),
    [
        ({}, {"start_again": {"refusal": "its log is gone"}}, "was not started again"),
        ({}, {"start_again": SILENT}, "could not confirm that it has started"),
        ({}, {"check_resume": verdict("exited", error="exit status 2")}, "has ended already"),
        ({}, {"check_resume": verdict("unclear", has_ended=True)}, "has ended since"),
        ({}, {"check_resume": verdict("unclear")}, "may not have loaded its checkpoint"),
        ({}, {"check_resume": verdict("from_start", step=2)}, "began from the start"),
        ({}, {"check_resume": {"refusal": "it is unknown"}}, "has not been seen to train"),
        ({}, {"end": SILENT}, "may still be running"),
        ({"job": "7"}, {"hold": {"refusal": "it was cancelled"}}, "was not started again"),
        ({"job": "7"}, {"hold": SILENT}, "was not started again"),
        ({"job": "7"}, {"release": SILENT}, "was not started again"),
    ],
)
async def test_every_other_ending_is_told_to_the_owner(described, answers, title):
    site = await restarting(Site(answers=answers).trained(**described).hang())
    site.wait(65)
    replies = [each.card for each in site.messages if each.thread and title in each.card.title]
    assert ("ana",) in [card.mention for card in replies]
    assert "resumed" not in site.text


async def test_a_job_that_begins_from_the_start_is_ended():
    site = Site(answers={"check_resume": verdict("from_start")}).trained(job="7").hang()
    await restarting(site)
    site.wait(3)
    assert site.sent[-2:] == ["check_resume", "end_job"]


async def test_a_fresh_start_that_its_collector_kills_is_no_failure():
    site = await restarting(Site(answers={"check_resume": verdict(None)}).trained().hang())
    site.wait(2)
    new = site.successor()
    site.wait(2)
    site.end(new, "failed", signal="SIGKILL")
    site.answers["check_resume"] = verdict("from_start")
    site.wait(1)
    assert site.alerts == ["stall fired", "stall resolved"]


@pytest.mark.parametrize(("step", "title"), [(900, "has resumed"), (0, "began from the start")])
async def test_a_job_on_another_node_is_judged_by_its_steps(step, title):
    site = await restarting(Site(answers={"check_resume": verdict(None)}).trained(job="7").hang())
    site.wait(3)
    site.engine.cluster.node("gpu2", site.now).source = "collector"
    site.start(node="gpu2", job="7").step = step
    site.wait(1)
    assert site.card(title)


async def test_a_job_that_is_restarted_again_ends_the_first_restart():
    site = await restarting(Site(answers={"check_resume": verdict(None)}).trained(job="7").hang())
    site.wait(3)
    site.successor()
    site.wait(1)
    await site.press((await site.type("restart 7")).card, "Restart now")
    site.wait(5)
    assert site.card("started again, and then stopped")
    assert site.sent.count("release") == 2


@pytest.mark.parametrize("described", [{}, {"job": "7"}], ids=["bare", "job"])
async def test_a_bot_that_restarts_at_every_poll_still_sees_it_through(described):
    site = await restarting(Site().trained(**described).hang())
    for _ in range(20):
        site.reload()
        site.wait(1 / 6)
    assert site.card("has resumed")
    assert len({each.cancel for each in site.requests if each.type == "start_again"}) == 1
