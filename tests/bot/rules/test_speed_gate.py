"""The `speed_gate` rule: a trial run's epochs take longer than its owner will accept."""

import pytest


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
