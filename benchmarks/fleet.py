"""Simulated nodes, each with one run on eight GPUs. They report through the collector's real link.

As a program it is the load on a bot: `fleet URL TOKEN NODES BEGAN WIDE JOBS`. The last WIDE nodes
share one run. If JOBS is 1, each run is a job, and a head node reports the queue. Each node number
on its standard input makes that node report a GPU fault at once.
"""

import asyncio
import gc
import random
import resource
import sys
import time
import uuid
from itertools import count

from bot.config import Config
from bot.engine import Engine
from bot.store.database import open_database
from bot.store.records import Store
from collectors import events
from collectors.config import CollectorSettings
from collectors.link.choose import choose_link

GPUS = 8
POLL_S = 10
AGE_S = 4 * 3600  # by then a run's history and speeds are full
_POLLS_PER_SAVE = 60
_POLLS_PER_DESCRIPTION = 6
_QUEUE_POLL_S = 30
_DRIVER_S = 0.1  # the heartbeat does not wait for the driver's answer


def node_name(number):
    return f"node{number:05}"


class SimulatedNode:
    """A source of the events that one busy, healthy node's collector would send."""

    def __init__(self, number, began, group=None, job=None):
        self.name, self._began, self._group, self.job = node_name(number), began, group, job
        self._run, self.user = f"{self.name}:4000:123456789", f"user-{group or self.name}"
        self._stream, self._sequence = uuid.uuid4().hex, count()
        self._random = random.Random(number)
        self._polls = count()
        # What never changes is built once, so that 12,500 nodes fit in one core.
        self._ranks = [
            events.RankActivity(pid=4001 + n, rank=n, cpu_cores=1.02) for n in range(GPUS)
        ]
        self._processes = [
            events.GpuProcess(pid=4001 + n, run=self._run, user=self.user, mem_mib=60_000)
            for n in range(GPUS)
        ]

    def poll(self, now):
        """The events of one poll, in the messages that a collector sends them in."""
        polls, step, run = next(self._polls), int(2 * (now - self._began)), self._run
        healthy = {"gpus": events.Health(state="ok")}
        beat = self._event(
            events.HeartbeatEvent, now, interval_s=POLL_S, runs=[run], sources=healthy
        )
        sample = [self._description(now)] if polls % _POLLS_PER_DESCRIPTION == 0 else []
        sample += [
            self._event(events.ActivityEvent, now, run=run, ranks=self._ranks),
            self.gpus(now),
        ]
        progress = {"step": step, "total_steps": 10**6, "loss": 2 + self._random.random()}
        files = [self._event(events.ProgressEvent, now, run=run, **progress)]
        if (step // (2 * POLL_S) + int(self.name[4:])) % _POLLS_PER_SAVE == 0:
            save = {"path": f"/out/{self.name}/checkpoint-{step}", "size_bytes": 2**33}
            files += [
                self._event(events.CheckpointEvent, now, run=run, step=step, complete=True, **save)
            ]
        return [beat], [*sample, *files]

    def gpus(self, now, xids=()):
        gpus = [
            {
                "index": index,
                "minor": index,
                "uuid": f"GPU-{self.name}-{index}-4c1e-9d3b-0123456789ab",
                "name": "NVIDIA H100 80GB HBM3",
                "util": 85 + int(16 * self._random.random()),
                "power_w": round(self._random.gauss(550, 35), 3),
                "power_limit_w": 700,
                "mem_used_mib": 61_000,
                "mem_total_mib": 81_559,
                "temperature_c": 55 + int(16 * self._random.random()),
                "clock_reasons": 0,
                "ecc_uncorrected": 0,
                "remap": "ok",
                "xids": xids if index == 0 else [],
                "processes": [self._processes[index]],
            }
            for index in range(GPUS)
        ]
        return self._event(events.GpuEvent, now, gpus=gpus)

    def _description(self, now):
        return self._event(
            events.RunEvent,
            now,
            run=self._run,
            user=self.user,
            group=self._group,
            job=self.job,
            name="pretrain",
            command=f"torchrun --nproc-per-node 8 pretrain.py --output_dir /out/{self.name}",
            started=self._began,
            pids=list(range(4000, 4001 + GPUS)),
            logs=[f"/out/{self.name}/train.log"],
            output_dirs=[f"/out/{self.name}"],
        )

    def _event(self, kind, now, **fields):
        stamp = {"stream": self._stream, "seq": next(self._sequence)}
        return kind(time=now, node=self.name, **stamp, **fields)


class SimulatedHead:
    """A source of the events of a head node, which polls the scheduler."""

    name = "head"

    def __init__(self, nodes, began):
        jobs = {}
        for node in nodes:
            job = {"id": node.job, "name": "pretrain", "user": node.user, "state": "running"}
            job |= {"started": began, "logs": [f"/out/{node.name}/train.log"], "workdir": "/out"}
            jobs.setdefault(node.job, job | {"gpus": {}})["gpus"][node.name] = GPUS
        names = dict.fromkeys(node.name for node in nodes)
        self._queue = events.JobsEvent(time=0, node=self.name, jobs=[*jobs.values()], nodes=names)
        self._polls = count()

    def poll(self, now):
        beat = events.HeartbeatEvent(time=now, node=self.name, interval_s=POLL_S, runs=[])
        if next(self._polls) % (_QUEUE_POLL_S // POLL_S):
            return [[beat]]
        return [beat], [self._queue.model_copy(update={"time": now})]


def store_mature_runs(state_dir, nodes, began):
    """Fill a database with long-running runs: simulate one node, then copy its rows."""
    engine, node = Engine(Config(), began), SimulatedNode(0, began)
    for seconds in range(0, AGE_S, POLL_S):
        engine.tick(began + seconds)
        for message in node.poll(began + seconds):
            for event in message:
                engine.apply(event)
    # When a collector connects, the bot forgets the runs that a publisher reported on its node.
    engine.cluster.nodes[node.name].source = "collector"
    with open_database(state_dir) as db:
        Store(db).snapshot(engine.cluster, engine.now)
        for table in ("nodes", "runs"):
            (row,) = db.execute(f"SELECT * FROM {table}")
            copies = ([c.replace(node.name, node_name(n)) for c in row] for n in range(1, nodes))
            with db:
                db.executemany(f"INSERT INTO {table} VALUES (?, ?)", copies)


async def _report(node, link, offset_s):
    due = time.time() + offset_s
    await asyncio.sleep(offset_s)
    connected = None
    while True:
        for message in node.poll(time.time()):
            for event in message:
                await link.publish(event)
            connected = connected or asyncio.create_task(link.run(None))
            await asyncio.sleep(_DRIVER_S)
        if connected.done():
            connected.result()
        due += POLL_S
        await asyncio.sleep(due - time.time())


async def _load(url, token, size, began, wide, has_jobs):
    nodes = []
    for number in range(size):
        group = "wide" if number >= size - wide else None
        job = str(size if group else number) if has_jobs else None
        nodes.append(SimulatedNode(number, began, group, job))
    if has_jobs:
        nodes.append(SimulatedHead(nodes, began))
    settings = CollectorSettings(bot_url=url, token=token)
    links = [choose_link(settings.model_copy(update={"node": n.name}), time.time) for n in nodes]
    async with asyncio.TaskGroup() as group:
        for number, node in enumerate(nodes):
            group.create_task(_report(node, links[number], POLL_S * number / size))
        while line := await asyncio.to_thread(sys.stdin.readline):
            await links[int(line)].publish(nodes[int(line)].gpus(time.time(), xids=[79]))


if __name__ == "__main__":
    gc.disable()  # with every node in one process, its pauses would be timed as the bot's
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    url, token, size, began, wide, has_jobs = sys.argv[1:]
    asyncio.run(_load(url, token, int(size), float(began), int(wide), has_jobs == "1"))
