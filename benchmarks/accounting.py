"""Measure the CPU time of the engine and the store for each GPU at each poll, with no network.

Run it from the repository's root: python -m benchmarks.accounting
"""

import asyncio
import tempfile
import time
from pathlib import Path

from benchmarks import measure
from benchmarks.fleet import GPUS, POLL_S, SimulatedNode
from bot.config import Config
from bot.engine import Engine
from bot.store.opening import open_store

NODES = 64
POLLS = 180  # half an hour, in which each run saves three times
BEGAN = 1_800_000_000.0


async def poll_us(*, accounting):
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder)) as store:
        engine, spent_s = Engine(Config(), BEGAN), 0.0
        if not accounting:
            engine.cluster.hooks.before_sample = lambda *_: None
        nodes = [SimulatedNode(number, BEGAN) for number in range(NODES)]
        for poll in range(POLLS):
            now = engine.now = BEGAN + poll * POLL_S
            events = [event for node in nodes for message in node.poll(now) for event in message]
            before_s = time.process_time()
            changes = [change for event in events for change in engine.apply(event)]
            store.commit([*changes, *engine.tick(now)], engine.cluster, now)
            if poll % 6 == 0:  # as often as a cluster of 2,048 nodes stores each one
                store.save_nodes(engine.cluster, engine.cluster.nodes)
                await store.archive.catch_up()
            spent_s += time.process_time() - before_s
    return spent_s / (NODES * GPUS * POLLS) * 1e6


if __name__ == "__main__":
    pairs = [[asyncio.run(poll_us(accounting=on)) for on in (False, True)] for _ in range(5)]
    without, with_it = (measure.percentile(times, 0.5) for times in zip(*pairs, strict=True))
    share = (with_it - without) * 1e-6 * 16_384 / POLL_S
    print(
        f"µs a GPU a poll, median of 5: {without:.1f} without accounting, {with_it:.1f} with it. "
        f"At 16,384 GPUs the difference is {share:.1%} of a core; {measure.machine()}"
    )
