"""Measure what keeping alerts' events costs: with every run healthy, and then with all hung.

Run it from the repository's root: python -m benchmarks.feedback
"""

import argparse
import asyncio
import gc
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import measure
from benchmarks.fleet import AGE_S, GPUS, POLL_S, SimulatedNode, store_mature_runs
from bot.config import Config
from bot.engine import Engine
from bot.feedback.keeper import CaseKeeper
from bot.store.opening import open_store
from collectors.common.units import MIB

_TURNS_PER_POLL = 100


def poll(node, now, hung):
    events = [event for message in node.poll(now) for event in message]
    if not hung:
        return events
    sample = next(event for event in events if event.type == "gpu")
    gpus = [gpu.model_copy(update={"util": 0, "power_w": gpu.power_w / 7}) for gpu in sample.gpus]
    idle = sample.model_copy(update={"gpus": gpus})
    kept = (event for event in events if event.type in ("heartbeat", "run", "gpu"))
    return [idle if event is sample else event for event in kept]


async def play(engine, keeper, fleet, polls, hung):
    spent_s, longest_s, most_bytes = 0.0, 0.0, 0
    for turn in range(polls * _TURNS_PER_POLL):
        now = engine.now = engine.now + POLL_S / _TURNS_PER_POLL
        nodes = fleet[turn % _TURNS_PER_POLL :: _TURNS_PER_POLL]
        events = [event for node in nodes for event in poll(node, now, hung)]
        changes = [change for event in events for change in engine.apply(event)]
        changes += engine.tick(now)
        began, began_on_loop = time.process_time(), time.thread_time()
        keeper.observe_turn(events, changes)
        if turn % 5 == 0:
            await keeper.write_due()
        spent_s += time.process_time() - began
        longest_s = max(longest_s, time.thread_time() - began_on_loop)
        most_bytes = max(most_bytes, keeper.captures.memory_bytes)
    print(
        f"{len(fleet) * GPUS:,} GPUs, {'hung' if hung else 'healthy'}: "
        f"{spent_s / (polls * POLL_S):.2%} of a core, at most {longest_s * 1000:.0f} ms of a turn "
        f"and {most_bytes / MIB:.1f} MiB; {measure.machine()}"
    )


async def main(nodes):
    with tempfile.TemporaryDirectory() as name:
        folder, now = Path(name), time.time()
        store_mature_runs(folder, nodes, now - AGE_S)
        with open_store(folder) as store:
            config = Config(server={"state_dir": folder}, rules={"stall": {"after": "4m"}})
            engine = Engine(config, now, store.load())
        fleet = [SimulatedNode(number, now - AGE_S) for number in range(nodes)]
        gc.freeze()  # as the bot does once it has started
        with closing(CaseKeeper(engine)) as keeper:
            await play(engine, keeper, fleet, 6, hung=False)
            await play(engine, keeper, fleet, 30, hung=True)
        sizes = [path.stat().st_size for path in (folder / "feedback").iterdir()]
        print(f"  {len(sizes):,} cases, {sum(sizes) / MIB:.1f} MiB on disk")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048)
    asyncio.run(main(**vars(parser.parse_args())))
