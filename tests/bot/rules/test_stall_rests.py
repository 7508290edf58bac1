"""`stall` on runs whose GPUs are idle by design, as in the rollouts of reinforcement learning."""

import pytest


def validate_in_bursts(line, run):
    for _ in range(3):
        run.hang()
        line.play(1)
        run.hang("work")
        line.play(0.5)


def test_a_run_that_often_rests_may_take_a_long_first_rollout(line):
    run = line.start()
    validate_in_bursts(line, run)
    run.hang()
    line.play(30)
    assert line.alerts == []
    line.play(11)
    assert line.alerts == ["stall fired"]
    assert "as its GPUs often rest" in line.text


@pytest.mark.parametrize(("cores", "expected"), [(0.1, []), (0.0, ["stall fired"])])
def test_later_a_rest_far_longer_than_usual_needs_some_cpu(line, cores, expected):
    run = line.start()
    run.cpu_cores = 0.1
    for _ in range(6):
        run.hang()
        line.play(1)
        run.resume()
        line.play(1)
    run.hang()
    run.cpu_cores = cores
    line.play(26)
    assert line.alerts == expected


def test_one_long_start_up_is_not_a_habit_of_resting(line):
    run = line.start()
    run.hang()
    line.play(2)
    run.resume()
    line.play(1)
    run.hang()
    line.play(6)
    assert line.alerts == ["stall fired"]


def test_busy_workers_excuse_idle_ranks_for_a_rollout(line, run):
    run.hang()
    run.cpu_cores, run.activity = 0.0, {"helper_cores": 8}
    line.play(30)
    assert line.alerts == []
    line.play(11)
    assert line.alerts == ["stall fired"]


@pytest.mark.parametrize(("cores", "earliest", "latest"), [(0.15, 40, 46), (0.01, 2.5, 3.5)])
def test_plain_output_is_life_only_on_a_working_cpu(line, run, cores, earliest, latest):
    run.hang()
    run.cpu_cores = cores
    line.play(earliest, lambda: line.send("output", run))
    assert line.alerts == []
    line.play(latest - earliest, lambda: line.send("output", run))
    assert line.alerts == ["stall fired"]


def test_a_pause_that_showed_life_does_not_raise_the_limit(line, run):
    run.hang()
    run.activity = {"written_bytes": 10**8}
    line.play(15)
    run.resume()
    run.activity = {}
    line.play(2)
    assert line.alerts == []
    run.hang()
    line.play(3.5)
    assert line.alerts == ["stall fired"]
