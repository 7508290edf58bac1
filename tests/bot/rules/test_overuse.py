"""The `overuse` rule: a user's GPUs in use differ from those that the scheduler granted."""

import pytest

from tests.support.jobs import job, polling
from tests.support.timeline import Timeline


def test_using_more_than_was_granted_counts_gpus_outside_any_job_too(line):
    line.start(gpus=[0, 1], job="7")
    loose = line.start("loose", gpus=[2])
    line.play(2, polling(line, job()))
    assert line.alerts == ["overuse fired"]
    assert "ana is using more GPUs than requested on gpu1: 3 used / 1 requested" in line.text
    assert "outside any job, is on gpu1 GPU 2" in line.text
    assert line.messages[0].card.mention == ("ana",)
    line.end(loose)
    line.play(1, polling(line, job(), job("8")))
    assert line.alerts == ["overuse fired", "overuse resolved"]


def test_granted_gpus_left_unused(line):
    line.start(job="7")
    line.play(29, polling(line, job(gpus=4)))
    assert line.alerts == []
    line.play(2, polling(line, job(gpus=4)))
    assert "leaving 3 granted GPUs unused on gpu1: 1 used / 4 requested" in line.text


@pytest.mark.parametrize("granted", [job(gpus=None), job(gpus=0, shares_gpus=True)], ids=str)
def test_a_grant_that_cannot_be_counted_is_no_overuse(line, granted):
    line.start(job="7")
    line.play(60, polling(line, granted))
    assert line.alerts == []


def test_an_answer_from_before_the_job_began_is_no_evidence(line):
    line.play(1, polling(line))
    line.start(job="7")
    line.play(10, lambda: line.send("heartbeat", node="head"))
    assert line.alerts == []


def test_a_machine_that_no_scheduler_hands_out_has_no_overuse(line):
    line.start(node="desk")
    line.play(10, polling(line))
    assert line.alerts == []


@pytest.mark.parametrize(
    "then",
    [
        pytest.param([], id="gone"),
        pytest.param([job(gpus=2, state="finished")], id="over"),
        pytest.param([job(gpus=2, state="pending") | {"gpus": {}}], id="requeued"),
        pytest.param([job(gpus=1)], id="one-of-its-pods-has-ended"),
    ],
)
def test_a_job_that_leaves_the_queue_just_before_it_leaves_its_gpus_is_no_overuse(line, then):
    run = line.start(gpus=[0, 1], job="7")
    line.play(10, polling(line, job(gpus=2)))
    line.play(0.7, polling(line, *then))
    line.end(run)
    line.play(2, polling(line, *then))
    assert line.alerts == []


def test_a_sample_from_before_a_job_ended_is_no_evidence():
    line = Timeline({"rules": {"overuse": {"after": 3}}})
    line.start(job="7")
    line.play(10, polling(line, job()))
    for _ in range(20):
        line.now += 1
        polling(line)()
        line.send("heartbeat", interval_s=10)
        line.keep(line.engine.tick(line.now))
    assert line.alerts == []


def test_a_job_that_ends_just_before_the_first_queue_is_no_overuse(line):
    run = line.start(job="7")
    line.play(10)
    line.play(0.5, polling(line))
    line.end(run)
    line.play(2, polling(line))
    assert line.alerts == []


def test_a_process_that_outlives_its_job_is_overuse_a_minute_later(line):
    line.start(job="7")
    line.play(10, polling(line, job()))
    line.play(1, polling(line))
    assert line.alerts == []
    line.play(0.4, polling(line))
    assert line.alerts == ["overuse fired"]


def test_jobs_that_keep_ending_do_not_hide_an_overuse(line):
    line.start(gpus=[0, 1, 2])
    for number in range(4):
        line.play(0.5, polling(line, job(str(number))))
    assert line.alerts == ["overuse fired"]
