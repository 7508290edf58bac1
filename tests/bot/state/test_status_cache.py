"""The noted statuses of a large cluster must be those that a fresh look gives."""

import random
from dataclasses import fields

import pytest

from bot.bus import Bus
from bot.config import Config
from bot.engine import Engine
from bot.state import status_cache
from bot.state.availability import gpu_statuses, status
from bot.state.drains import mark_drained
from bot.state.node import GpuState, Node
from bot.state.status_cache import all_statuses
from bot.store.opening import open_store
from collectors.events import GpuEvent, JobsEvent

NAMES = [f"gpu{number}" for number in range(60)]
READINGS = [
    *[{"processes": []}] * 6,
    *[{"processes": [{"pid": 7}]}] * 3,
    {"processes": None},
    {"processes": [], "mem_used_mib": 9000},
    {"processes": [], "lost": True},
    {"processes": [], "remap": "failed"},
    {"processes": [{"pid": 7, "slice": 1}], "slices": [{"id": 1}, {"id": 2}]},
]


@pytest.fixture
def bus(tmp_path, monkeypatch):
    monkeypatch.setattr(status_cache, "_MIN_NODES", 1)
    with open_store(tmp_path) as store:
        yield Bus(Engine(Config(), 1000), store, lambda: 1000)


def assert_as_fresh(cluster, now):
    fresh = {name: gpu_statuses(cluster, node, now) for name, node in cluster.nodes.items()}
    assert {name: list(each) for name, each in all_statuses(cluster, now).items()} == fresh
    return {state for each in fresh.values() for state in each}


def test_samples_queues_commands_and_silence_are_all_followed(bus):
    chance, cluster, seen = random.Random(1), bus.engine.cluster, set()
    for _ in range(3):
        samples = {n: [{"index": i} | chance.choice(READINGS) for i in range(3)] for n in NAMES}
        bus._turn([GpuEvent(time=1000, node=name, gpus=gpus) for name, gpus in samples.items()])
        seen |= assert_as_fresh(cluster, 1000)
        grants = {name: chance.randrange(4) for name in NAMES}
        job = {"id": "1", "user": "ana", "state": "running", "gpus": grants}
        closed = dict.fromkeys(chance.sample(NAMES, 20), "draining")
        bus._turn([JobsEvent(time=1000, node="head", jobs=[job], closed_nodes=closed)])
        seen |= assert_as_fresh(cluster, 1000)
    assert seen >= {"free", "busy", "held", "lost", "faulty", "unknown", "granted", "closed"}
    for node in map(cluster.nodes.get, NAMES[:30]):
        bus.commit(bus.engine.retire_gpus(node, node.gpus[:1], "ana", 1000))
    for name in NAMES[30:]:
        mark_drained(cluster.nodes[name], "fans", "ana", 1000)
    assert_as_fresh(cluster, 1000)
    assert "free" not in assert_as_fresh(cluster, 2000)


@pytest.mark.parametrize("value", [1, [1], "failed", 0.0])
def test_the_quick_test_for_faults_misses_no_field(value):
    node = Node("gpu1", 0, sampled_s=0)
    for field in fields(GpuState):
        gpu = GpuState(0, "a")
        setattr(gpu, field.name, value)
        if gpu.is_faulty:
            assert status(node, gpu, 0) in ("lost", "faulty"), field.name
