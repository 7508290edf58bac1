"""Every view agrees on which GPUs are free."""

import pytest

from bot.commands import json_views, lists
from bot.commands.overview import overview
from bot.state.availability import free_gpus
from tests.support.jobs import job, polling
from tests.support.timeline import Timeline


def statuses(line):
    """The GPUs' statuses, after checking that the overview and the lists of free GPUs agree."""
    found = [gpu["status"] for gpu in json_views.list_gpus(line.engine)]
    free = [index for index, status in enumerate(found) if status == "free"]
    card = overview(line.engine)
    assert card.title.startswith(f"{len(free)} of 4 GPUs free")
    for index, status in enumerate(found):
        assert status == "busy" or any(status in row for row in card.table if row[1] == str(index))
    assert [gpu.index for gpu in free_gpus(line.engine.cluster, line.now).get("gpu1", [])] == free
    assert bool(lists.free(line.engine, []).table) == bool(free)
    return found


def test_granted_gpus_are_not_free_before_or_while_a_job_uses_them():
    line = Timeline()
    line.play(1, polling(line, job(gpus=3)))
    assert statuses(line) == ["granted", "granted", "granted", "free"]
    line.start(gpus=[1], job="7")
    line.play(1, polling(line, job(gpus=3)))
    assert statuses(line) == ["granted", "busy", "granted", "free"]


@pytest.mark.parametrize("fields", [{"gpus": 0}, {"state": "failed"}, {"gpus": None}])
def test_a_job_that_holds_no_gpus_takes_none(fields):
    line = Timeline()
    line.play(1, polling(line, job(**fields)))
    assert statuses(line) == ["free"] * 4


def test_a_draining_node_has_no_free_gpus_and_must_still_report():
    line = Timeline()
    queue = {"jobs": [job()], "nodes": {"gpu1": None}, "closed_nodes": {"gpu1": "draining"}}
    line.play(1, lambda: line.send("jobs", node="head", **queue))
    assert statuses(line) == ["granted", "closed", "closed", "closed"]
    assert "gpu1 takes no new jobs (draining)." in overview(line.engine).lines
    line.silent.add("gpu1")
    line.play(3, lambda: line.send("jobs", node="head", **queue))
    assert line.alerts == ["node_down fired"]


def test_a_faulty_gpu_is_never_free_even_beside_a_run():
    line = Timeline()
    line.readings = {"remap": "failed"}
    line.start()
    line.play(1)
    assert statuses(line) == ["faulty"] * 4


def test_a_faulty_gpu_does_not_stand_in_for_a_granted_one():
    line = Timeline()
    line.play(1, polling(line, job(gpus=3)))
    line.engine.cluster.nodes["gpu1"].gpus[0].remap = "failed"
    assert statuses(line) == ["faulty", "granted", "granted", "granted"]


def test_mig_slices_are_granted_one_by_one():
    line = Timeline()
    line.readings = {"slices": [{"id": 1}, {"id": 2}]}
    line.play(1, polling(line, job(gpus=3)))
    assert [row[2] for row in overview(line.engine).table[1:]] == ["granted"] * 3 + ["free"] * 5
    assert [gpu.index for gpu in free_gpus(line.engine.cluster, line.now)["gpu1"]] == [2, 3]
