"""Cancelling by policy, up to the first request that would reach a node."""

import pytest

from tests.support.policy import AUTO, requests, stalled_run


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
    cancels = line.engine.cancels
    line.keep(cancels.overrule(cancels.active_on(run.id), "ana", line.now, stop=False))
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


def test_a_training_that_joins_the_job_during_a_warning_keeps_the_job_alive():
    line, run = stalled_run(AUTO, job="7")
    cancel = line.engine.cancels.active_on(run.id)
    assert cancel.job.id == "7"
    line.start("second", gpus=[1], job="7")
    line.keep(line.engine.cancels.overrule(cancel, "ana", line.now, stop=True))
    assert (requests(line), cancel.job) == (["prepare"], None)
