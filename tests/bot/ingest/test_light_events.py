"""The fast parser must agree with `parse_event` and the limits on every line that it takes."""

import json

import pytest

from benchmarks.fleet import SimulatedNode
from bot.config import Config
from bot.engine import Engine
from bot.ingest import limits
from bot.ingest.light_events import light_event
from bot.store.codec import encode
from collectors import events

NOW = 1_700_000_000.0
ODD_VALUES = [
    *("null", "true", "0", "-1", "1.0", "1.5", "1e11", "1e999", "NaN", str(2**63), str(2**70)),
    *('""', '"1"', '"NaN"', '"ok"', '"gpu"', r'"\ud800"', r'"\u0000é"', "[]", "{}", "[null]"),
    *(json.dumps("é" * length) for length in (256, 257, 4096, 4097)),
    json.dumps([1] * 4097),
]


def samples():
    gpu = SimulatedNode(1, 0).gpus(NOW, xids=[79]).gpus[0]
    gpu = gpu.model_copy(update={"slices": [events.MigSlice(id=1)]})
    job = events.Job(id="1", user="ana", state="running", gpus={"gpu1": 8}, logs=["/log"])
    stamp = {"time": NOW, "node": "gpu1", "stream": "a", "seq": 1}
    return [
        events.GpuEvent(**stamp, gpus=[gpu]),
        events.ActivityEvent(**stamp, run="r", ranks=[events.RankActivity(pid=1)]),
        events.ProgressEvent(**stamp, run="r", step=3, loss=0.1),
        events.JobsEvent(**stamp, jobs=[job], nodes={"gpu1": "down"}),
    ]


def variants(value):
    """Yield the value with each of its parts, in turn, left out or replaced by "@"."""
    yield "@"
    if isinstance(value, dict):
        yield value | {"from_a_later_release": "@"}
        for key, item in value.items():
            yield {name: each for name, each in value.items() if name != key}
            yield {name: each for name, each in value.items() if name != key} | {"@": item}
            yield from (value | {key: variant} for variant in variants(item))
    elif isinstance(value, list):
        yield from ([variant] for variant in variants(value[0] if value else None))


@pytest.mark.parametrize("event", samples(), ids=lambda event: event.type)
def test_a_collectors_line_is_taken_and_stands_in_for_the_model(event):
    light = light_event(event.model_dump_json().encode())
    assert isinstance(light, type(event))
    assert (light.type, light) == (event.type, event)
    assert events.parse_event(light.model_dump_json()) == event
    assert light.model_dump_json(exclude_none=True) == event.model_dump_json(exclude_none=True)
    assert light.model_copy(update={"time": 1}) == event.model_copy(update={"time": 1})


@pytest.mark.parametrize("event", samples(), ids=lambda event: event.type)
def test_whatever_it_takes_is_valid_and_has_the_same_values(event):
    texts = map(json.dumps, variants(event.model_dump(mode="json")))
    lines = {text.replace('"@"', odd).encode() for text in texts for odd in ODD_VALUES}
    taken = {line: light for line in lines if (light := light_event(line))}
    assert 20 < len(taken) < len(lines)
    for line, light in taken.items():
        assert limits.trimmed(line) == line
        assert repr(fields(light)) == repr(fields(events.parse_event(line))), line


def fields(value):
    if isinstance(value, events.Record):
        return {name: fields(getattr(value, name)) for name in value.__class__.model_fields}
    return [*map(fields, value)] if isinstance(value, list) else value


def test_the_engine_learns_the_same_from_either():
    node, engines = SimulatedNode(1, NOW), [Engine(Config(), NOW), Engine(Config(), NOW)]
    for now in range(int(NOW), int(NOW) + 200, 10):
        for event in (event for message in node.poll(now) for event in message):
            engines[0].apply(event)
            engines[1].apply(light_event(event.model_dump_json().encode()) or event)
        for engine in engines:
            engine.tick(now)
    usual, light = ([*e.cluster.nodes.values(), *e.cluster.runs.values()] for e in engines)
    assert [*map(encode, light)] == [*map(encode, usual)]
