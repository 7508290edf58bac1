import pytest
from matplotlib.colors import to_hex

from bot.charts.figure import figure_of
from bot.charts.snapshot import current_chart
from bot.diagnosis.survey import NodeRank, Survey
from bot.diagnosis.suspects import diagnose
from collectors.requests import RankSample
from tests.support.timeline import Timeline


def stalled(load):
    line = Timeline({"rules": {"stall": {"after": 60}}})
    trainee = line.start(gpus=range(4))
    line.play(5)
    trainee.hang(load)
    line.play(3)
    assert line.alerts == ["stall fired"]
    return line, trainee


def blame(line, node="gpu1", **sample):
    (alert,) = line.engine.alerts
    survey = Survey([NodeRank(node, RankSample(state="stopped", **sample))])
    return line.engine.note_diagnosis(alert, diagnose(survey), reply=False)


def chart(line):
    return current_chart(line.engine, *line.engine.cluster.runs.values())


def marked(line):
    suspect = chart(line).suspect
    return suspect.name, [(gpu.node, gpu.index) for gpu in suspect.gpus if gpu.is_suspect]


def test_the_rules_suspect_is_drawn_in_red():
    line, _ = stalled(["spin", "spin", "idle", "spin"])
    figure = figure_of(chart(line))
    assert "Suspect: rank 2 on gpu1 GPU 2" in [text.get_text() for text in figure.texts]
    outlined = [bar for bar in figure.axes[0].patches if not bar.get_fill()]
    assert [(bar.get_center()[0], to_hex(bar.get_edgecolor())) for bar in outlined] == [
        (pytest.approx(2), "#d1242f")
    ]


def test_nothing_is_marked_unless_the_alert_names_a_suspect():
    line, _ = stalled(["idle", "idle", "spin", "spin"])
    assert chart(line).suspect is None


def test_a_diagnosis_outranks_the_rule():
    line, trainee = stalled(["spin", "spin", "idle", "spin"])
    blame(line, rank=1)
    assert marked(line) == ("rank 1 on gpu1 GPU 1", [("gpu1", 1)])
    blame(line, pid=trainee.pid + 3)
    assert marked(line) == (f"pid {trainee.pid + 3} on gpu1 GPU 3", [("gpu1", 3)])


def test_a_rank_that_has_exited_is_marked_on_the_gpu_that_it_left():
    line, trainee = stalled("spin")
    trainee.gpus.remove(1)
    line.play(0.5)
    blame(line, rank=1)
    assert marked(line) == ("rank 1 on gpu1 GPU 1", [("gpu1", 1)])
    trainee.gpus.remove(2)  # now either GPU could have been its own
    line.play(0.5)
    assert marked(line) == ("rank 1 on gpu1", [])


def test_one_gpu_of_many_nodes():
    line = Timeline({"rules": {"stall": {"after": 60}}})
    parts = [line.start(gpus=range(4), node=f"n{n}", group="one") for n in range(16)]
    line.play(2)
    for part in parts:
        part.hang("spin")
    line.play(2)
    blame(line, "n11", rank=3)
    assert marked(line) == ("rank 3 on n11 GPU 3", [("n11", 3)])
    assert figure_of(chart(line)).axes[0].get_xlabel() == "64 GPUs on 16 nodes"
