"""How a run can be stopped, when its job has a node on which none of it is seen."""

import pytest

from bot.commands import cancel_prompts
from bot.terminal.text import as_text
from tests.support.timeline import Timeline

JOB = {"id": "7", "user": "ana", "state": "running"}


def two_node_job(line, gpus):
    line.send("jobs", node="head", jobs=[JOB | {"gpus": gpus}], nodes=dict.fromkeys(gpus))
    trainee = line.start(job="7", on_sigterm="saves")
    line.engine.cluster.nodes["gpu1"].source = "collector"
    return trainee


@pytest.mark.parametrize(
    ("gpus", "second_node", "can_save"),
    [
        pytest.param({"gpu1": 4, "gpu2": 4}, None, False, id="it-has-no-collector"),
        pytest.param({"gpu1": 4, "gpu2": 4}, "collector", True, id="it-reports-no-run"),
        pytest.param({"gpu1": 4, "cpu1": 0}, None, True, id="it-has-no-gpu"),
    ],
)
def test_a_save_is_offered_only_if_no_rank_can_be_missed(line, gpus, second_node, can_save):
    trainee = two_node_job(line, gpus)
    if second_node:
        line.engine.cluster.node("gpu2", line.now).source = second_node
    offer = cancel_prompts.for_run(line.engine, line.engine.cluster.runs[trainee.id])
    assert ("Save and cancel" in [button.label for button in offer.buttons]) == can_save
    assert ("also holds gpu2, which gpuward cannot see" in as_text(offer)) != can_save


@pytest.mark.parametrize(("silent", "warned"), [(set(), True), ({"gpu2"}, False)])
def test_a_policy_waits_while_one_of_the_jobs_nodes_is_silent(silent, warned):
    line = Timeline({"cancel": {"auto": ["stall"]}})
    trainee = two_node_job(line, {"gpu1": 4, "gpu2": 4})
    line.nodes.append("gpu2")
    line.season(trainee)
    line.engine.cluster.nodes["gpu2"].source, line.silent = "collector", silent
    trainee.hang()
    line.play(5)
    assert ("has stalled" in line.text, "will be cancelled" in line.text) == (True, warned)
