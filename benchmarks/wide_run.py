"""Measure what one run on many nodes costs: replaying it, cancelling it, and the engine's poll.

Run it from the repository's root: python -m benchmarks.wide_run [replay] [cancel] [engine]
"""

import argparse
import asyncio
import gc
import json
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Semaphore

from benchmarks import measure
from benchmarks.fleet import AGE_S, POLL_S, SimulatedNode, store_mature_runs
from bot.bus import Bus
from bot.config import Config
from bot.engine import Engine
from bot.ingest.light_events import light_event
from bot.replay import replay
from bot.store.database import open_database
from bot.store.records import Store
from collectors.events import parse_event
from tests.support.wide import PHASES, START, WideCluster, WideCollectors

SHAPES = {
    "by group": {},
    "by group, spread": {"spread": True},
    "by job, with a queue, spread": {"join_by": "job", "queue": True, "spread": True},
    "by job, publishers, spread": {"join_by": "job", "collectors": False, "spread": True},
}


def replay_s(cluster, own_turn, other_turn):
    """Return the CPU time that `replay` spends on each phase, and the number of alerts."""
    seconds = Counter()

    def lines():
        for phase, polls in PHASES.items():
            for number in range(polls):
                own_turn.acquire()
                batch = [json.dumps(event) for event in cluster.poll(phase, number)]
                began = time.thread_time()
                yield from batch
                seconds[phase] += time.thread_time() - began
                other_turn.release()

    alerts = sum(change.what == "fired" for _, change in replay(lines(), Config(), print))
    return seconds, alerts


def compare_replays(nodes, shapes):
    """The two replays take turns, poll by poll, so that the machine's load affects both alike."""
    for name in shapes:
        clusters = [WideCluster(nodes, wide=wide, **SHAPES[name]) for wide in (True, False)]
        turns = [Semaphore(1), Semaphore(0)]
        with ThreadPoolExecutor(2) as pool:
            (wide, alerts), (narrow, _) = pool.map(replay_s, clusters, turns, turns[::-1])
        ratios = {phase: wide[phase] / narrow[phase] for phase in PHASES}
        print(
            f"replay, {nodes:,} nodes, {name}: {wide.total() / narrow.total():.2f} times "
            f"({measure.verdict(max(ratios.values()) <= 1.5)}), "
            f"{wide.total() / sum(PHASES.values()):.2f} s a poll, {alerts} alerts\n  "
            + ", ".join(f"{phase} {ratio:.2f}" for phase, ratio in ratios.items())
        )


async def cancel(nodes):
    """Save and cancel a run through the bus and the store. The collectors' own time counts too."""
    engine, cluster = Engine(Config(), START), WideCluster(nodes)
    with tempfile.TemporaryDirectory() as folder, open_database(Path(folder)) as db:
        bus = Bus(engine, Store(db), lambda: engine.now)
        collectors = WideCollectors(cluster, bus)
        for event in cluster.phase("join"):
            engine.apply(parse_event(json.dumps(event)))
        (run,) = engine.cluster.runs.values()
        began = time.process_time()
        record, changes = engine.cancels.begin(run, "save", "ana", engine.now, by_owner=True)
        bus.commit(changes)
        rounds = []
        while record.stage != "done":
            asked = collectors.requests
            await asyncio.sleep(0)
            if collectors.requests == asked:
                bus.commit(engine.tick(engine.now + 0.25))
            else:
                rounds.append(time.process_time() - began)
                began = time.process_time()
    print(
        f"cancel, {nodes:,} nodes: {record.result} after {len(rounds)} rounds, "
        f"{sum(rounds) / len(rounds):.2f} s a round, at most {max(rounds):.2f} s "
        f"({measure.verdict(max(rounds) < 1)})"
    )


def engine_poll(nodes, polls=7):
    """Time `apply` and `tick` over runs with full histories, ticking 20 times a second."""
    fleet = [SimulatedNode(number, START) for number in range(nodes)]
    with tempfile.TemporaryDirectory() as folder:
        store_mature_runs(Path(folder), nodes, START)
        before_mib = measure.rss_mib(os.getpid())
        with open_database(Path(folder)) as db:
            engine = Engine(Config(), START + AGE_S, Store(db).load())
    turns, polls_s, longest_s = 20 * POLL_S, [], 0.0
    gc.disable()  # as in the bot, which collects garbage between turns
    for poll in range(polls + 2):
        polls_s.append(0.0)
        for turn in range(turns):
            engine.now = now = START + AGE_S + POLL_S * (poll + turn / turns)
            sent = (e for node in fleet[turn::turns] for message in node.poll(now) for e in message)
            events = [light_event(event.model_dump_json().encode()) or event for event in sent]
            began = time.process_time()
            for event in events:
                engine.apply(event)
            engine.tick(now)
            took_s = time.process_time() - began
            polls_s[-1] += took_s
            longest_s = max(longest_s, took_s) if poll >= 2 else 0.0
    gc.enable()
    print(
        f"engine, {nodes:,} nodes: {sum(polls_s[2:]) / polls:.2f} s a poll, longest turn "
        f"{longest_s * 1000:.0f} ms, {measure.rss_mib(os.getpid()) - before_mib:.0f} MiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["engine", "replay", "cancel"])
    parser.add_argument("--nodes", type=int, help="by default 12,500, 1,024 and 2,048")
    parser.add_argument("--shape", action="append", choices=SHAPES, help="for replay")
    options = parser.parse_args()
    # The cancel goes first, so that its rounds do not pay for collecting the others' garbage.
    if "cancel" in options.parts:
        asyncio.run(cancel(options.nodes or 2048))
    if "engine" in options.parts:
        engine_poll(options.nodes or 12_500)
    if "replay" in options.parts:
        compare_replays(options.nodes or 1024, options.shape or SHAPES)
    print(measure.machine())
