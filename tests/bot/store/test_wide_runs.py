"""A run on many nodes is stored a few times, and not once for each node or each answer."""

import asyncio
from collections import Counter

import pytest

from bot.bus import Bus
from bot.cancel.record import Cancel
from bot.engine import Engine
from bot.state.node import Node
from bot.state.run import Run
from bot.store import records
from bot.store.opening import open_store
from bot.store.snapshots import Snapshots
from collectors.events import RunEndedEvent
from collectors.requests import Answer
from tests.support.processes import until
from tests.support.timeline import Timeline

NAMES = [f"gpu{number}" for number in range(100)]


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        yield store


@pytest.fixture
def line(store):
    line = Timeline()
    for name in NAMES:
        line.engine.cluster.node(name, line.now).source = "collector"
        line.start(node=name, group="wide", pids=[41])
        line.send("heartbeat", node=name, stream="first", seq=5)
    store.snapshot(line.engine.cluster, line.now)
    return line


@pytest.fixture
def written(monkeypatch, line):
    counts, encode = Counter(), records.encode
    monkeypatch.setattr(records, "encode", lambda x: counts.update([type(x)]) or encode(x))
    return counts


def test_a_round_stores_it_once(line, store, written):
    snapshots = Snapshots(store, line.engine.cluster, line.now)
    for _ in range(4):
        snapshots.store_part(snapshots.due_at)
    assert written == {Node: 100, Run: 1}
    (run,) = Engine(line.config, line.now, store.load()).cluster.runs.values()
    assert run.nodes == NAMES


def test_an_event_that_only_the_node_was_stored_with_counts_after_a_crash(line, store):
    (run,) = line.engine.cluster.runs.values()
    ending = {"node": "gpu70", "run": run.parts[70].id, "stream": "first", "seq": 6}
    event = RunEndedEvent(time=line.now, outcome="finished", **ending)
    line.engine.apply(event)
    store.save_nodes(line.engine.cluster, {"gpu70"})
    restarted = Engine(line.config, line.now, store.load())
    restarted.apply(event)  # its collector sends again what was not acknowledged
    assert restarted.cluster.runs[run.id].parts[70].outcome == "finished"


def test_a_shutdown_in_several_transactions_stores_everything_once(
    line, store, written, monkeypatch
):
    monkeypatch.setattr(records, "_NODES_PER_TRANSACTION", 8)
    Snapshots(store, line.engine.cluster, line.now).store_all(line.now)
    assert written == {Node: 100, Run: 1}
    assert {node.seq for node in store.load().nodes} == {5}


async def test_the_answers_to_its_cancel_are_stored_together(line, store, written):
    arrival = asyncio.Lock()

    async def confirm(request):
        async with arrival:  # each answer arrives in a turn of its own
            await asyncio.sleep(0)
        return Answer(id=request.id)

    bus = Bus(line.engine, store, lambda: line.now)
    bus.collectors.update(dict.fromkeys(NAMES, confirm))
    (run,) = line.engine.cluster.runs.values()
    cancel, changes = line.engine.cancels.begin(run, "save", "ana", line.now, by_owner=True)
    bus.commit(changes)
    serving = asyncio.create_task(bus.run())
    await until(lambda: not bus._dispatch_tasks)
    assert store.load().cancels[0].stage == cancel.stage == "done"
    assert written[Node] == 0
    assert max(written[Run], written[Cancel]) <= 10
    serving.cancel()
    await asyncio.wait([serving])
