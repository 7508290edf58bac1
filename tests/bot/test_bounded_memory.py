"""Nothing grows with the runs that have come and gone, and a large state is stored in parts."""

import asyncio
import sqlite3
from collections import Counter

import pytest

from bot import bus as bus_module
from bot.bus import Bus
from bot.config import Config
from bot.engine import Engine
from bot.store.database import open_database
from bot.store.records import Store
from bot.store.snapshots import Snapshots
from bot.text.cards import Card, Notice
from collectors.common.units import DAY
from collectors.events import HeartbeatEvent
from tests.support.churn import Churn
from tests.support.processes import until
from tests.support.timeline import START, Timeline


@pytest.fixture
def database(tmp_path):
    with open_database(tmp_path) as database:
        yield database


def peak_entries(churn, days):
    peak = Counter()
    for _ in range(days):
        churn.play(1)
        peak |= churn.entries()
    return peak


@pytest.mark.heavy
def test_months_of_short_runs_leave_nothing_behind(database):
    churn = Churn(database, runs_per_day=24)
    first, first_rows = peak_entries(churn, 32), churn.rows()
    second, second_rows = peak_entries(churn, 32), churn.rows()
    assert min(churn.seen[kind] for kind in ("runs", "alerts", "cancels", "mutes")) >= 20
    assert {"Cluster.runs", "Queues._by_poller", "Board.mutes"} <= first.keys()
    assert {k: (first[k], n) for k, n in second.items() if n > 1.2 * first[k] + 4} == {}
    kept_for_a_year = ("audit", "usage")
    grown = {table for table, rows in second_rows.items() if rows > 1.4 * first_rows[table] + 4}
    assert grown <= set(kept_for_a_year)

    churn.now += 366 * DAY
    churn.play(1)
    assert all(churn.rows()[table] < first_rows[table] / 10 for table in kept_for_a_year)


def test_a_crash_just_after_a_run_ends_does_not_bring_it_back(database):
    line, store = Timeline(), Store(database)
    run = line.start()
    line.play(5)
    store.snapshot(line.engine.cluster, line.now)
    line.end(run, "finished")
    store.commit([change for _, change in line.changes], line.engine.cluster, line.now)
    assert "has finished" in line.text

    line.engine, line.changes = Engine(line.config, line.now, store.load()), []
    line.heartbeat = {"runs": []}
    line.play(1)
    assert line.messages == []
    assert line.engine.cluster.runs[run.id].outcome == "finished"


def test_a_large_cluster_is_stored_in_parts_that_can_each_be_restored(database):
    line, store = Timeline(), Store(database)
    for number in range(100):
        line.start(node=f"gpu{number}", group="ends" if number in (0, 99) else f"{number}")
    snapshots, stored = Snapshots(store, line.engine.cluster, line.now), []
    for _ in range(4):
        snapshots.store_part(snapshots.due_at)
        restored = Engine(line.config, line.now, store.load()).cluster
        assert restored.runs["gpu0-train"].nodes == ["gpu0", "gpu99"]
        stored.append(len(restored.runs))
    assert stored == [32, 64, 96, 99]
    assert snapshots.due_at == START + 60


def test_a_node_is_stored_with_the_end_of_its_part_of_a_run_that_goes_on(database):
    line, store = Timeline(), Store(database)
    parts = [line.start(node=node, group="both") for node in ("gpu1", "gpu2")]
    store.snapshot(line.engine.cluster, line.now)
    line.end(parts[1])
    store.save_nodes(line.engine.cluster, {"gpu2"})
    (run,) = store.load().runs
    assert [part.node for part in run.live_parts] == ["gpu1"]


@pytest.mark.parametrize("with_a_change", [False, True])
def test_no_node_is_stored_ahead_of_a_run_on_it(database, with_a_change):
    """After a restart, the events that the node's record covers are dropped as repeats."""
    line, store = Timeline(), Store(database)
    _, second = (line.start(node=node, group="both") for node in ("gpu1", "gpu2"))
    neighbour, cluster = line.start("other", node="gpu2"), line.engine.cluster
    store.snapshot(cluster, line.now)
    line.end(second, "failed", stream="life", seq=7)
    if with_a_change:
        store.commit([cluster.runs[neighbour.id]], cluster, line.now)
    else:
        store.save_nodes(cluster, {"gpu2"})
    restored = Engine(line.config, line.now, store.load()).cluster
    assert restored.nodes["gpu2"].last_seq("life") == 7
    assert [part.outcome for part in restored.runs["gpu1-train"].parts] == [None, "failed"]


async def test_a_bot_that_cannot_store_stops_judging_and_loses_nothing(database, monkeypatch):
    def refuse(*_):
        refusals.append(1)
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(bus_module, "_RETRY_S", 0.01)
    monkeypatch.setattr(bus_module, "_MAX_UNSTORED", 50)
    store, refusals = Store(database), []
    bus = Bus(Engine(Config(), START), store, lambda: START)
    with monkeypatch.context() as patch:
        patch.setattr(store, "commit", refuse)
        bus.commit(Notice(f"key-{number}", Card("Hello")) for number in range(50))
        await bus.publish(HeartbeatEvent(time=START, node="gpu1"))
        running = asyncio.create_task(bus.run())
        await until(lambda: len(refusals) > 3)
        assert bus.engine.cluster.nodes == {}
    await until(lambda: bus.engine.cluster.nodes)
    running.cancel()
    await asyncio.wait([running])
    assert len(store.messages.unsent()) == 50
