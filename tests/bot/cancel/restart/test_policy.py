"""Restarts by policy, against a scripted collector."""

import re

import pytest

from bot.text.cards import Notice
from tests.support.scripted_site import Site

OWNERS = {"tuning": {"auto_restart": ["stall", "failed"]}}
ADMINS = {"cancel": {"auto_restart": ["stall", "failed"]}}


def test_it_is_off_by_default():
    for site in (Site().trained().hang(), Site().trained().crash()):
        site.wait(30)
        assert site.sent == []


@pytest.mark.parametrize("mishap", [Site.hang, Site.crash])
@pytest.mark.parametrize(("settings", "described"), [({}, OWNERS), (ADMINS, {})])
def test_it_warns_and_restarts_after_the_grace(settings, described, mishap):
    site = mishap(Site(settings).trained(**described))
    assert site.card("will be restarted in 10m").mention == ("ana",)
    site.wait(7)
    assert site.sent == ["plan_restart"]
    site.wait(5)
    assert site.card("has resumed")


@pytest.mark.parametrize("mishap", [Site.hang, Site.crash])
async def test_calling_it_off_is_final(mishap):
    site = mishap(Site().trained(**OWNERS))
    await site.press(site.card("will be restarted"), "Call it off")
    site.wait(30)
    assert site.sent == ["plan_restart"]


@pytest.mark.parametrize("command", ["cancel train", "restart train"])
async def test_a_failed_runs_restart_can_be_called_off_by_typing(command):
    site = Site().trained(**OWNERS).crash()
    await site.press((await site.type(command)).card, "Call it off")
    site.wait(15)
    assert site.sent == ["plan_restart"]


async def test_the_owner_need_not_wait_for_the_grace():
    site = Site().trained(**OWNERS).hang()
    await site.press(site.card("will be restarted"), "Restart now")
    site.wait(2)
    assert site.card("has resumed")


def test_a_run_that_recovers_is_left_alone():
    site = Site().trained(**OWNERS).hang()
    site.run.resume()
    site.wait(15)
    assert site.sent == ["plan_restart"]
    assert site.card("called off: the alert is over")


@pytest.mark.parametrize(
    ("status", "starts"), [({}, 1), ({"signal": "SIGKILL"}, 0), ({"signal": "SIGTERM"}, 0)]
)
def test_a_hang_that_times_out_is_restarted_but_not_one_that_is_killed(status, starts):
    site = Site().trained(tuning={"auto_restart": ["stall"]}).hang().crash("nccl", **status)
    site.wait(12)
    assert site.sent.count("start_again") == starts


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("cuda_oom", "torch.OutOfMemoryError: CUDA out of memory"),
        ("host_oom", "Killed"),
        ("disk_full", "OSError: [Errno 28] No space left on device"),
        ("traceback", "SyntaxError: invalid syntax"),
        ("traceback", "ModuleNotFoundError: No module named 'peft'"),
        ("traceback", "ImportError: cannot import name 'x'"),
    ],
)
def test_an_error_that_would_recur_is_not_restarted(kind, text):
    site = Site().trained(**OWNERS).crash(kind, text)
    site.wait(15)
    assert site.sent == []
    assert "would only happen again" in site.text


@pytest.mark.parametrize(
    ("saved_step", "waits"), [(None, [10, 20, 40]), (900, [10, 20, 40]), (1000, [10] * 4)]
)
def test_at_most_three_in_a_row_without_a_new_checkpoint(saved_step, waits):
    site = Site().trained(**OWNERS)
    for _ in range(4):
        site.crash().wait(42)
        site.reload()
        if "3 times in a row" not in site.text:
            site.successor()
            site.wait(2)
            if saved_step:
                site.run.step = saved_step
                site.save(site.run)
    notices = (change for _, change in site.changes if isinstance(change, Notice))
    titles = {each.key: each.card.title for each in notices if "will be" in each.card.title}
    assert [int(re.search(r"in (\d+)m", title)[1]) for title in titles.values()] == waits
    assert site.sent.count("start_again") == len(waits)


@pytest.mark.parametrize(
    ("settings", "described", "told"), [({}, OWNERS, True), (ADMINS, {}, False)]
)
def test_only_an_owner_who_asked_is_told_what_to_set(settings, described, told):
    refusal = {"plan_restart": {"refusal": "set GPUWARD_RESUMES=1"}}
    site = Site(settings, refusal).trained(**described).hang()
    site.wait(15)
    assert site.sent == ["plan_restart"]
    assert ("GPUWARD_RESUMES" in site.text) == told


def test_a_run_that_cannot_be_restarted_falls_to_the_policy_that_cancels():
    settings = {"cancel": {"auto_restart": ["stall"], "auto": ["stall"]}}
    site = Site(settings, {"plan_restart": {"refusal": "it is a pipeline"}}).trained().hang()
    site.wait(12)
    assert site.card("Cancelled train")


@pytest.mark.parametrize("settings", [{"cancel": {"dry_run": True}}, {"alerts": {"shadow": True}}])
def test_a_dry_run_stops_nothing(settings):
    site = Site(settings).trained(**OWNERS).hang()
    site.wait(12)
    assert site.sent == ["plan_restart"]
    assert site.card("would have been restarted")
