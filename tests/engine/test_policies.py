"""Cancelling by policy, up to the first request that would reach a node."""

import pytest

from bot.cancel.record import Dispatch
from tests.support.timeline import Timeline


def stalled_run(settings=None, **described):
    line = Timeline(settings or {})
    run = line.start(**described)
    line.engine.cluster.nodes["gpu1"].source = "collector"
    line.season(run)
    run.hang()
    line.play(4)
    return line, run


def requests(line):
    return [change.request.type for _, change in line.changes if isinstance(change, Dispatch)]


AUTO = {"cancel": {"auto": ["stall"]}}


def test_it_is_off_by_default():
    line, _ = stalled_run()
    line.play(600)
    assert (requests(line), len(line.messages)) == ([], 1)


@pytest.mark.parametrize(
    ("settings", "described"), [(AUTO, {}), ({}, {"tuning": {"auto_cancel": ["stall"]}})]
)
def test_it_warns_and_acts_only_after_the_grace(settings, described):
    line, _ = stalled_run(settings, **described)
    warning = line.messages[1].card
    assert "will be cancelled in 10m" in warning.title
    assert (warning.buttons[0].label, warning.mention) == ("Keep it running", ("ana",))
    line.play(8.5)
    assert requests(line) == []
    line.play(0.5)
    assert requests(line)[0] == "prepare"


def test_keep_it_running_is_for_good():
    line, run = stalled_run(AUTO)
    desk = line.engine.cancels
    line.keep(desk.overrule(desk.active_on(run.id), "ana", line.now, stop=False))
    line.play(600)
    assert requests(line) == []
    assert "was called off" in line.text


def test_a_run_that_recovers_is_spared():
    line, run = stalled_run(AUTO)
    run.resume()
    line.play(30)
    assert requests(line) == []
    assert "called off: the alert is over" in line.text


@pytest.mark.parametrize("blindness", [{"silent": {"gpu1"}}, {"readings": {"util": None}}], ids=str)
def test_it_never_acts_on_unknown_data(blindness):
    line, _ = stalled_run(AUTO)
    vars(line).update(blindness)
    line.play(25)
    assert requests(line) == []


@pytest.mark.parametrize(
    "settings",
    [{"cancel": {"auto": ["stall"], "dry_run": True}}, AUTO | {"alerts": {"shadow": True}}],
)
def test_a_dry_run_only_says_so(settings):
    line, _ = stalled_run(settings)
    line.play(600)
    assert requests(line) == []
    assert line.text.count("would have been cancelled") == 1


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        pytest.param([60] * 4, "wait", id="too-few"),
        pytest.param([45] * 5, "keep", id="at-the-keep-limit"),
        pytest.param([45] * 5 + [500] * 9, "keep", id="a-keep-is-final"),
        pytest.param([50] * 5, "cancel", id="at-the-cancel-limit"),
        pytest.param([47] * 7, "wait", id="in-between"),
        pytest.param([47] * 8, "cancel", id="in-between-for-eight"),
        pytest.param([49, 49, 49, 49, 49, 40, 35], "keep", id="only-the-last-five"),
    ],
)
def test_the_speed_gate(line, times, verdict):
    run = line.start(tuning={"keep_under_s": 45, "cancel_over_s": 50})
    run.logs = False
    for epoch, seconds in enumerate([900, 900, *times]):  # epochs 0 and 1 do not count
        line.send("epoch", run, epoch=epoch, seconds=seconds)
        line.play(0.2)
    assert ("speed_gate fired" in line.alerts) == (verdict == "cancel")
    assert ("has passed its speed gate" in line.text) == (verdict == "keep")


@pytest.mark.parametrize(
    ("own", "in_doubt", "expected"),
    [(True, False, ["speed_gate fired"]), (False, False, []), (True, True, [])],
)
def test_the_gate_counts_old_epochs_only_if_they_are_surely_this_jobs(
    line, own, in_doubt, expected
):
    run = line.start(tuning={"cancel_over_s": 50}, log_in_doubt=in_doubt)
    for epoch in range(1, 8):
        line.send("epoch", run, epoch=epoch, seconds=60, historic=True, own=own)
    line.play(1)
    assert line.alerts == expected


def test_a_quiet_run_still_gets_the_gate_that_its_owner_set(line):
    run = line.start(tuning={"cancel_over_s": 50, "quiet": True})
    for epoch in range(1, 8):
        line.send("epoch", run, epoch=epoch, seconds=60)
    line.play(1)
    assert line.alerts == ["speed_gate fired"]


def test_a_training_that_joins_the_job_during_a_warning_keeps_the_job_alive():
    line, run = stalled_run(AUTO, job="7")
    cancel = line.engine.cancels.active_on(run.id)
    assert cancel.job.id == "7"
    line.start("second", gpus=[1], job="7")
    line.keep(line.engine.cancels.overrule(cancel, "ana", line.now, stop=True))
    assert (requests(line), cancel.job) == (["prepare"], None)
