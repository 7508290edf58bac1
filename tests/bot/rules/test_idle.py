"""The `idle` rule: a run holds GPU memory and does no work."""

import pytest


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        pytest.param({"interactive": True}, ["idle fired"], id="notebook"),
        pytest.param({"command": "python hold.py"}, ["idle fired"], id="never-worked"),
        pytest.param({"command": "ollama runner"}, [], id="model-server"),
    ],
)
def test_memory_held_for_an_hour_with_no_work(line, described, expected):
    run = line.start(**described)
    run.hang()
    line.play(59)
    assert line.alerts == []
    line.play(120)
    assert line.alerts == expected
    run.resume()
    line.play(1)
    assert line.alerts == expected + ["idle resolved"] * len(expected)


def test_a_suspended_run_still_holds_its_gpu(line):
    run = line.start()
    line.season(run)
    run.hang()
    run.suspended = True
    line.play(62)
    assert line.alerts == ["idle fired"]
    assert "It holds 29.3 GiB" in line.text and "It is suspended." in line.text


def test_an_app_that_works_in_bursts_is_idle_and_not_stalled(line):
    run = line.start("app")
    run.logs = False
    for _ in range(12):
        run.resume()
        line.play(2)
        run.hang()
        line.play(10)
    assert line.alerts == []
    line.play(55)
    assert line.alerts == ["idle fired"]
