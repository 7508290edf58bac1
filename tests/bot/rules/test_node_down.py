"""The `node_down` rule: a node has stopped reporting."""

import pytest

from tests.support.jobs import polling


def test_a_silent_node_is_one_alert_and_holds_the_others(line):
    hung, healthy = line.start("hung"), line.start("healthy", gpus=[1])
    line.season(hung)
    hung.hang()
    line.play(5)
    line.silent = {"gpu1"}
    line.play(60)
    line.silent = set()
    line.play(20)
    assert line.alerts == ["stall fired", "node_down fired", "node_down resolved"]
    assert line.engine.cluster.runs[healthy.id].ended_at is None


@pytest.mark.parametrize(("reason", "expected"), [(None, ["node_down fired"]), ("drained", [])])
def test_a_node_that_is_out_of_service_is_not_down(line, reason, expected):
    line.play(1, polling(line))
    line.silent = {"gpu1"}
    line.play(10, polling(line, reason=reason))
    assert line.alerts == expected
