import math
import struct
from base64 import b64decode
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from bot.state.history import History
from bot.store.database import open_database
from bot.store.records import Store
from tests.support.timeline import START, Timeline

HOUR = 3600
CODEC = TypeAdapter(History)


def fed(seconds, step=lambda t: t, *, poll_s=10, blind=lambda t: False):
    history = History()
    for t in range(0, seconds + 1, poll_s):
        if not blind(t):
            history.note(START + t, step=step(t), loss=2.0, util=90, power_w=500)
    return history


def speeds(history, after=0, before=math.inf):
    spans = (s for s in history.spans() if after <= s.start - START and s.end - START <= before)
    return [round(s.steps / s.timed_s, 2) for s in spans if s.timed_s]


def gaps(history):
    pairs = pairwise(history.spans())
    return [(a.end - START, b.start - START) for a, b in pairs if b.start > a.end]


def test_a_long_run_is_covered_whole_in_a_few_kilobytes_with_a_fine_last_hour():
    history = fed(72 * HOUR)
    spans = list(history.spans())
    assert (spans[0].start, spans[-1].end) == (START, START + 72 * HOUR)
    assert max(s.end - s.start for s in spans if s.start > START + 71 * HOUR + 60) <= 45
    assert max(s.end - s.start for s in spans) < 2 * HOUR
    assert set(speeds(history)) == {1}
    assert gaps(history) == []
    assert len(CODEC.dump_json(history)) < 8000


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda t: 2 * t % 500, id="count-restarts-each-epoch"),
        pytest.param(lambda t: (t + 290) // 300 * 600, id="logs-every-five-minutes"),
        pytest.param(lambda t: 2 * t + 50_000 if t else 0, id="resumes-far-ahead"),
        pytest.param(lambda t: 2 * t + 10**12, id="count-beyond-single-precision"),
    ],
)
def test_a_steady_run_has_a_steady_speed(step):
    assert set(speeds(fed(HOUR + 200, step))) == {2}


def test_a_hang_is_zero_while_it_lasts_and_after_it():
    assert set(speeds(fed(HOUR, lambda t: min(t, 1800)), after=1850)) == {0}
    past = fed(48 * HOUR, lambda t: min(t, 10 * HOUR) + max(0, t - 15 * HOUR))
    assert set(speeds(past, 10 * HOUR, 15 * HOUR)) == {0}
    assert set(speeds(past, 15 * HOUR + 10)) == {1}


def test_a_hang_that_ends_in_a_restart_stays_zero():
    history = fed(HOUR, lambda t: min(t, 1000) if t < 2000 else t - 2000)
    assert set(speeds(history, 1050, 1950)) == {0}


def test_a_hung_runs_last_loss_is_not_read_again():
    spans = list(fed(HOUR, lambda t: min(t, 1800)).spans())
    assert {s.loss for s in spans if s.end <= START + 1800} == {2}
    assert all(math.isnan(s.loss) for s in spans if s.start >= START + 1800)


@pytest.mark.parametrize("hours", [1, 48])
def test_a_period_without_data_stays_a_gap(hours):
    history = fed(hours * HOUR, blind=lambda t: 600 < t < 1800)
    assert gaps(history) == [(600, 1800)]
    assert set(speeds(history)) == {1}


def test_slow_polling_is_not_a_row_of_gaps():
    history = fed(10 * HOUR, poll_s=300)
    assert all(end <= HOUR / 2 for _, end in gaps(history))
    assert set(speeds(history)) == {1}


def test_one_event_from_the_future_does_not_end_the_history():
    history = fed(600)
    for t in (10**6, 610, 620):
        history.note(START + t, step=t, loss=None, util=5, power_w=None)
    spans = list(history.spans())
    assert (spans[0].start, spans[-1].end, spans[-1].util) == (START, START + 620, 5)


def test_it_is_stored_with_its_run(tmp_path):
    timeline = Timeline()
    trainee = timeline.start()
    timeline.play(2)
    trainee.hang()
    timeline.send("progress", trainee, step=500, loss=math.nan)
    timeline.play(1)
    (run,) = timeline.engine.cluster.runs.values()
    with open_database(tmp_path) as database:
        Store(database).snapshot(timeline.engine.cluster, timeline.now)
        (loaded,) = Store(database).load().runs
    assert loaded.history == run.history != History()
    assert list(loaded.history.spans())[-1].bad_loss


def test_the_stored_form_is_little_endian_and_checked():
    stored = CODEC.dump_python(fed(0), mode="json")
    assert struct.unpack("<8f", b64decode(stored["table"]))[-3:] == (2, 90, 500)
    with pytest.raises(ValidationError, match="cut short"):
        CODEC.validate_python(stored | {"table": stored["table"][:16]})


reading = st.none() | st.floats()
pauses = st.sampled_from([0, 0.01, 10, 10, 10, 500, 1e6, -5, -5000])


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.tuples(pauses, st.none() | st.integers(), reading, reading), max_size=40))
def test_any_readings_leave_it_ordered_bounded_and_storable(notes):
    history, time = History(), START
    for pause_s, step, loss, util in notes * 12:
        time += pause_s
        history.note(time, step=step, loss=loss, util=util, power_w=util)
    spans = list(history.spans())
    assert len(spans) <= 170
    assert all(a.start <= a.end <= b.start for a, b in pairwise(spans))
    assert CODEC.validate_json(CODEC.dump_json(history)) == history
