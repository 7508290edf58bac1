"""Memory utilisation on its way from a GPU event to the JSON and to a chart."""

import json
import math

from pydantic import TypeAdapter

from bot.charts.panels import panels_of
from bot.charts.snapshot import current_chart
from bot.commands.json_views import list_gpus
from bot.state.history import History


def memory_line(line, run):
    chart = current_chart(line.engine, line.engine.cluster.runs[run.id])
    (panel,) = (each for each in panels_of(chart) if "utilisation" in each.title)
    return [value for _, value in panel.mem_utils]


def test_it_is_listed_and_charted_even_after_downsampling(line):
    run = line.start()
    run.mem_util = 40
    line.play(90)
    assert [gpu["mem_util"] for gpu in list_gpus(line.engine)] == [40, None, None, None]
    run.hang("spin")
    line.play(2)
    values = memory_line(line, run)
    assert (set(values[:-10]), values[-1]) == ({40}, 0)


def test_it_has_no_line_if_it_is_unknown(line):
    run = line.start()
    line.play(1)
    assert memory_line(line, run) == []


def test_a_history_stored_without_it_goes_on():
    codec, history = TypeAdapter(History), History()
    readings = {"step": None, "loss": None, "util": 90, "power_w": 500}
    for time in range(0, 100, 10):
        history.note(time, **readings)
    stored = json.loads(codec.dump_json(history))
    del stored["mem_utils"]
    history = codec.validate_json(json.dumps(stored))
    history.note(100, **readings, mem_util=40)
    *old, new = history.spans()
    assert old and all(span.util == 90 and math.isnan(span.mem_util) for span in old)
    assert new.mem_util == 40
