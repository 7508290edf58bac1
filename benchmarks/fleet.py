"""Simulated nodes, each with one run on eight GPUs. They report through the collector's real link.

As a program it is the load on a bot: `fleet URL TOKEN NODES BEGAN`. Each node number on its
standard input makes that node report a GPU fault at once.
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
_DRIVER_S = 0.1  # the heartbeat does not wait for the driver's answer


def node_name(number):
    return f"node{number:05}"


class SimulatedNode:
    def __init__(self, number, began):
        self.name, self._began = node_name(number), began
        self._run, self._user = f"{self.name}:4000:123456789", f"user-{self.name}"
        self._stream, self._sequence = uuid.uuid4().hex, count()
        self._random = random.Random(number)
        self._polls = count()

    def poll(self, now):
        """The events of one poll, in the messages that a collector sends them in."""
        polls, step, run = next(self._polls), int(2 * (now - self._began)), self._run
        healthy = {"gpus": events.Health(state="ok")}
        beat = self._event(
            events.HeartbeatEvent, now, interval_s=POLL_S, runs=[run], sources=healthy
        )
        sample = [self._description(now)] if polls % _POLLS_PER_DESCRIPTION == 0 else []
        ranks = [{"pid": 4001 + rank, "rank": rank, "cpu_cores": 1.02} for rank in range(GPUS)]
        sample += [self._event(events.ActivityEvent, now, run=run, ranks=ranks), self.gpus(now)]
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
                "util": self._random.randint(85, 100),
                "power_w": round(self._random.gauss(550, 35), 3),
                "power_limit_w": 700,
                "mem_used_mib": 61_000,
                "mem_total_mib": 81_559,
                "temperature_c": self._random.randint(55, 70),
                "clock_reasons": 0,
                "ecc_uncorrected": 0,
                "remap": "ok",
                "xids": xids if index == 0 else [],
                "processes": [
                    {"pid": 4001 + index, "run": self._run, "user": self._user, "mem_mib": 60_000}
                ],
            }
            for index in range(GPUS)
        ]
        return self._event(events.GpuEvent, now, gpus=gpus)

    def _description(self, now):
        return self._event(
            events.RunEvent,
            now,
            run=self._run,
            user=self._user,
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


def store_mature_runs(state_dir, nodes, began):
    """One node is played through the engine since `began`, and stored under every name."""
    engine, node = Engine(Config(), began), SimulatedNode(0, began)
    for seconds in range(0, AGE_S, POLL_S):
        engine.tick(began + seconds)
        for message in node.poll(began + seconds):
            for event in message:
                engine.apply(event)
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


async def _load(url, token, size, began):
    nodes = [SimulatedNode(number, began) for number in range(size)]
    settings = CollectorSettings(bot_url=url, token=token)
    links = [choose_link(settings.model_copy(update={"node": n.name}), time.time) for n in nodes]
    async with asyncio.TaskGroup() as group:
        for number in range(size):
            group.create_task(_report(nodes[number], links[number], POLL_S * number / size))
        while line := await asyncio.to_thread(sys.stdin.readline):
            await links[int(line)].publish(nodes[int(line)].gpus(time.time(), xids=[79]))


if __name__ == "__main__":
    gc.disable()  # with every node in one process, its pauses would be timed as the bot's
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(_load(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])))
