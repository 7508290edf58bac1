"""Measure `gpuward serve` with a million ended runs: start-up, memory, and each form of query.

Run it from the repository's root: python -m benchmarks.archive
"""

import argparse
import asyncio
import random
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import measure
from bot.accounting.alert_record import AlertRecord
from bot.accounting.ended_run import EndedRun, SavedAt
from bot.store.archive import alerts, ledger, runs, schema
from collectors.common.units import DAY, HOUR
from tests.standins.slack.server import SlackStandIn
from tests.support.processes import Children
from tests.support.serve import Served, slack_settings

SPAN_S = 399 * DAY
NODES, USERS = 2048, 500
MODEL = "NVIDIA H100 80GB HBM3"


def ended_run(number, count, now, dice):
    """Half of all runs are ana's, on node0. Half are named `train`, and none of those is hers."""
    ended_at = now - SPAN_S * (1 - number / count)
    is_anas, failed = number % 2, dice.random() < 0.1
    node = "node0" if is_anas else f"node{dice.randrange(1, NODES)}"
    pid, name = dice.randrange(2**22), f"sweep-{number}" if is_anas else "train"
    folder = f"/scratch/project/outputs/{name}-{number}"
    return EndedRun(
        id=f"{node}:{pid}:{number}",
        part=f"{node}:{pid}:{number}",
        label=str(10**7 + number),
        name=name,
        started=ended_at - HOUR,
        ended_at=ended_at,
        ending="failed" if failed else "finished",
        nodes=[node],
        how="has failed" if failed else "has finished",
        user="rare" if number == 0 else "ana" if is_anas else f"user{dice.randrange(USERS)}",
        job=str(10**7 + number),
        command=f"torchrun --nproc-per-node 2 train.py --lr 1e-4 --output_dir {folder}",
        pids=[pid, pid + 1, pid + 2],
        gpus={node: [0, 1]},
        gpu_s={"working": 6000, "lost" if failed else "starting_and_saving": 1200},
        step=1000,
        total_steps=1000,
        loss=dice.random(),
        cause="nccl" if failed else None,
        checkpoint=SavedAt(f"{folder}/checkpoint-1000", 1000, ended_at - 600),
        logs=[f"{folder}/train.log"],
        output_dirs=[folder],
    )


def fill(path, count):
    """Store the runs as the bot does. Each failure also has an alert and an incident."""
    now, dice = time.time(), random.Random(1)
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA cache_size = -500000; PRAGMA synchronous = OFF")
        db.executescript(schema.upgrade_from(0))
        with db:
            for number in range(count):
                runs.add_run(db, run := ended_run(number, count, now, dice))
                if run.outcome == "failed":
                    at, node = run.ended_at, run.nodes[0]
                    times = (at, at, at + dice.uniform(0, HOUR), at + HOUR)
                    alerts.add_alert(db, AlertRecord(run.id, "failed", "", run.id, node, *times))
                    row = (run.id, run.started, run.title, run.user, MODEL, at - 600, at)
                    db.execute("INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, 0, 2)", row)
            db.executemany(f"INSERT INTO gpu_time VALUES ({', '.join('?' * 14)})", gpu_time(now))


def gpu_time(now):
    """Yield the totals of a cluster whose every node and user is busy in every hour."""
    for axis, count in (("all", 1), ("node", NODES), ("user", USERS)):
        names = sorted(f"{axis}{n}" for n in range(count)) if count > 1 else [""]
        for span_s in ledger.SPANS_S:
            back_s = SPAN_S if span_s > HOUR or count == 1 else ledger.HOURLY_FOR_S
            gpu_s = 8 * NODES * span_s / count
            parts = [gpu_s * share / 100 for share in (70, 3, 2, 5, 4, 3, 11, 1, 1)]
            for start in range(int((now - back_s) // span_s) * span_s, int(now), span_s):
                yield from ((axis, span_s, start, name, MODEL, *parts) for name in names)


def queries(count):
    """The paths to request and the commands to type, by what they stand for."""
    deep = f"{time.time() - 0.99 * SPAN_S}_0"
    subjects = ["", "me", "@rare", "@absent", "node0", "node7", "train", "sweep-1", "me 7d"]
    filters = ["user=ana", "outcome=failed", "user=rare", "name=absent", "node=node0&since=30d"]
    return {
        "/gpus history": [f"history {subject}" for subject in subjects],
        "/gpus RUN": [str(10**7), "train", "sweep-1", "node7:1", "absent"],
        "a page of 100": [f"/v1/history?{each}" for each in ("", *filters)],
        "a page of 100, 99% deep": [f"/v1/history?cursor={deep}&{f}" for f in ("", "user=ana")],
        "a page of 500": ["/v1/history?limit=500"],
        "two common filters that never meet": ["/v1/history?name=train&user=ana"],
        "the report of 7 days": ["/v1/report?period=7d"] * (count > 0),
        "the report of 399 days": ["/v1/report?period=399d"] * (count > 0),
    }


async def answer_s(bot, slack, query):
    if query.startswith("/"):
        began = time.perf_counter()
        answer = await bot.get(query)
        assert answer is not None and "error" not in answer, answer
        return time.perf_counter() - began
    reply = await slack.command("/gpus", query, "U1")
    return (await reply.wait("ended run|ago, after|No run is named", 30)).arrived - reply.sent


async def loop_delays_s(bot, during):
    """Time a trivial request until a task is done. An alert would be delayed by as much."""
    delays = []
    while not during.done():
        delays.append(await answer_s(bot, None, "/v1/alerts"))
        await asyncio.sleep(0.01)
    return delays


async def measure_bot(folder, count, repeats):
    with Children() as children:
        async with SlackStandIn() as slack:
            own = {"collector.enabled": False, "slack.users": {"ana": "U1"}}
            bot = Served(children, folder, slack_settings(slack) | own)
            began = time.monotonic()
            await bot.start()
            pid = bot.process.pid
            print(f"{count:,} runs: started in {time.monotonic() - began:.1f} s, ", end="")
            print(f"{measure.cpu_s(pid):.1f} s of CPU, {measure.rss_mib(pid):.0f} MiB")
            await slack.connected()

            async def ask_all():
                for what, forms in queries(count).items():
                    times = 3 if "report" in what else repeats
                    if took := [await answer_s(bot, slack, form) for form in forms * times]:
                        print(
                            f"  {what}: median {measure.percentile(took, 0.5) * 1000:.0f} ms, "
                            f"longest {max(took) * 1000:.0f} ms; "
                            f"at most {measure.peak_rss_mib(pid):.0f} MiB so far"
                        )

            asking = asyncio.create_task(ask_all())
            delays = await loop_delays_s(bot, asking)
            await asking
            print(
                f"  another request meanwhile: 99th percentile "
                f"{measure.percentile(delays, 0.99) * 1000:.0f} ms, "
                f"longest {max(delays) * 1000:.0f} ms; {measure.machine()}"
            )


def main(count, repeats, keep):
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as full:
        path = Path(keep or full, "state/archive.db")
        if not path.exists():
            path.parent.mkdir(parents=True)
            fill(path, count)
        print(f"The archive takes {path.stat().st_size / 2**20:,.0f} MiB.")
        asyncio.run(measure_bot(Path(empty), 0, repeats))
        asyncio.run(measure_bot(path.parents[1], count, repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000, help="how many runs to store")
    parser.add_argument("--repeats", type=int, default=20, help="of each query")
    parser.add_argument("--keep", help="a folder in which to keep the archive, for the next time")
    main(**vars(parser.parse_args()))
