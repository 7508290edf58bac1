import math
from itertools import pairwise
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from collectors.logs.reader import LogReader
from collectors.logs.tensorboard import EventReader

SAMPLES = Path(__file__).parent / "samples"
LOGS = [path.read_bytes()[-2500:] for path in sorted(SAMPLES.rglob("*.log"))]
EVENTS = next(SAMPLES.glob("*tfevents*")).read_bytes()
PIECES = [
    *["step ", "epoch ", "Epoch 1", "loss ", "val ", "time ", "batch=", "total_steps: ", "after "],
    *["Fold ", "INFO a:train_step:", " - ", "the ", "(min)", "_000", ":", "wandb: ", "Error: a"],
    *["0", "1", "7", "-3", "2.5", "1e999", "nan", "inf", "9" * 30, "9" * 400, "1,200", "1:02", "k"],
    *["/", " ", ",", "[", "]", "{", "}", "s", "|", "\n", "\r", "\b", "\0", "\x1b[A", "é", "٣", "²"],
    *[
        " 5%|# | ",
        " [00:01<00:02, 3it/s]",
        "epoch,step,loss\n",
        "Traceback (most recent call last)",
    ],
]
PATTERN = r"(?P<step>\S+) (?P<epoch>\S+) (?P<total_steps>\S+) (?P<epoch_seconds>\S+)"

texts = st.lists(st.sampled_from(PIECES), max_size=60).map("".join)
logs = st.one_of(
    st.sampled_from(LOGS),
    texts.map(str.encode),
    texts.map(lambda text: text.encode("utf-16")),
    st.binary(max_size=300),
)
cuts = st.lists(st.floats(0, 1), max_size=12)
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow],
)


def read_in_parts(reader, data, fractions=()):
    places = [0, *sorted(int(fraction * len(data)) for fraction in fractions), len(data)]
    for start, end in pairwise(places):
        reader.feed(data[start:end])
        assert_sane(reader.reading())
    assert_sane(reader.reading(final=True))
    return repr((reader.reading(), reader.reading(final=True)))  # NaN is not equal to itself


def assert_sane(reading):
    for count in (reading.step, reading.total_steps, reading.total_epochs):
        assert count is None or (isinstance(count, int) and 0 <= count < 2**63)
    assert reading.epoch is None or math.isfinite(reading.epoch)
    assert all(math.isfinite(epoch) and 0 < s < math.inf for epoch, s in reading.epoch_times)
    assert len(reading.metrics) <= 8
    assert all(map(math.isfinite, reading.metrics.values()))


@seeded
@given(logs, cuts)
def test_a_reading_does_not_depend_on_how_bytes_are_split(data, fractions):
    assert read_in_parts(LogReader(), data, fractions) == read_in_parts(LogReader(), data)


@seeded
@given(texts, cuts)
def test_nor_does_it_with_a_pattern(text, fractions):
    whole = read_in_parts(LogReader([PATTERN]), text.encode())
    assert read_in_parts(LogReader([PATTERN]), text.encode(), fractions) == whole


@seeded
@given(st.integers(0, len(EVENTS)), st.binary(max_size=12), cuts)
def test_nor_does_a_damaged_event_file(place, damage, fractions):
    data = EVENTS[:place] + damage + EVENTS[place + len(damage) :]
    assert read_in_parts(EventReader(), data, fractions) == read_in_parts(EventReader(), data)


def test_one_byte_at_a_time():
    data = (SAMPLES / "hf4_cuda_oom.log").read_bytes()[-1500:]
    every_byte = [place / len(data) for place in range(len(data))]
    assert read_in_parts(LogReader(), data, every_byte) == read_in_parts(LogReader(), data)
