"""The `time_limit` rule: a job is about to reach its time limit with unsaved work."""

import pytest

from tests.support.jobs import job, polling
from tests.support.timeline import START


@pytest.mark.parametrize(
    ("save_every_minutes", "steps_per_s", "expected"),
    [
        pytest.param(None, 1, ["time_limit fired"], id="never-saves"),
        pytest.param(70, 1, ["time_limit fired"], id="next-save-is-too-late"),
        pytest.param(55, 1, [], id="will-save-just-in-time"),
        pytest.param(None, 15, [], id="will-finish-first"),
    ],
)
def test_a_time_limit_matters_only_if_it_would_cost_work(
    line, save_every_minutes, steps_per_s, expected
):
    run = line.start(job="7")
    run.steps_per_s = steps_per_s
    for minute in range(1, 111):
        line.play(1, polling(line, job(ends_by=START + 7200)))
        if save_every_minutes and minute % save_every_minutes == 0:
            line.save(run)
    assert line.alerts == expected
    if expected:
        assert "reaches its time limit in 30m" in line.text
        line.save(run)
        line.play(1, polling(line, job(ends_by=START + 7200)))
        assert line.alerts == [*expected, "time_limit resolved"]
