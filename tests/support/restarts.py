"""A real collector in the test's process, and the requests of a restart as a bot sends them."""

import asyncio
import json
import os
import shlex
import shutil
import sys
import time
from contextlib import closing, suppress

import psutil

from collectors.agent import Agent
from collectors.config import CollectorSettings
from collectors.events import Gpu, GpuProcess, Health, RunEndedEvent, RunEvent, parse_event
from collectors.gpus.source import Sample
from collectors.requests import Answer, CheckResume, End, PlanRestart, Prepare, StartAgain
from tests.support.processes import until
from tests.support.serve import STANDINS

ROOT = STANDINS.parents[1]
RESTART = "0123abcd"
PYTHON = "/usr/bin/python3"  # every user may run it
RESUME = {"GPUWARD_RESUME_ARGS": "--resume {checkpoint}"}


def trainers_in(folder):
    """The live processes below `folder` that run a script named like `train.py`."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            argv = process.cmdline()
            if (
                "python" in "".join(argv[:1])
                and any(word.endswith("train.py") for word in argv[1:3])
                and process.cwd().startswith(str(folder))
            ):
                found.append(process)
    return found


class TrainersOnGpus:
    """A source of GPU samples that shows the test's trainers on one GPU."""

    def __init__(self, folder):
        self._folder, self.more_pids = folder, []

    async def sample(self):
        pids = [*(each.pid for each in trainers_in(self._folder)), *self.more_pids]
        processes = [GpuProcess(pid=pid, mem_mib=20_000) for pid in pids]
        return Sample(gpus=[Gpu(index=0, processes=processes)], health=Health(state="ok"))

    async def close(self):
        pass


class Node:
    """One node with a collector, on which the trainers in `folder` run."""

    def __init__(self, children, folder, state_dir):
        self.children, self.folder, self.state_dir = children, folder, state_dir
        self.gpus = TrainersOnGpus(folder)
        self.events = []
        self._task = None
        shutil.copy(STANDINS / "resumable_train.py", folder / "train.py")

    def collect(self, **settings):
        async def publish(event):
            self.events.append(event)

        own = {"node": "gpu1", "interval": 0.1, "scheduler": "auto", "poll_scheduler": False}
        settings = CollectorSettings(**(own | settings))
        self.agent = Agent(settings, self.state_dir, self.gpus, publish, time.time)
        self._task = asyncio.create_task(self.agent.run())

    async def stop_collecting(self):
        self._task.cancel()
        await asyncio.wait([self._task])

    def shell(self, line, env=RESUME, **options):
        """Run a line of bash, in which TRAIN stands for the trainer's command."""
        line = line.replace("TRAIN", f"{PYTHON} train.py --output_dir out")
        return self.children.start(line, env=env, **({"cwd": self.folder} | options))

    async def train(self, options="--hang_at 50", env=RESUME, **more):
        """Start the trainer, and return its run's id once it has hung or crashed."""
        known = self.run_ids
        self.shell(f"exec TRAIN {options} > train.log 2>&1", env, **more)
        run = await self.new_run(known)
        await self.stuck()
        return run

    async def stuck(self, flags=("hung_at_*", "crashed", "half_saved")):
        await until(lambda: any(any(self.folder.glob(f"*/.{flag}")) for flag in flags))

    @property
    def run_ids(self):
        return list(dict.fromkeys(each.run for each in self.events_of(RunEvent)))

    async def new_run(self, known=(), timeout=20):
        return await until(lambda: next((r for r in self.run_ids if r not in known), None), timeout)

    def events_of(self, kind, run=None):
        return [e for e in self.events if isinstance(e, kind) and run in (None, e.run)]

    async def ended(self, run, timeout=20):
        return (await until(lambda: self.events_of(RunEndedEvent, run), timeout))[0]

    async def ask(self, kind, run, **fields):
        answer = await self.agent.answer(kind(id="r1", run=run, expires=1e12, **fields))
        answer.model_dump_json()  # it must be fit to send
        return answer

    async def plan(self, run):
        return await self.ask(PlanRestart, run)

    async def kill(self, run):
        """Stop the run as the bot does."""
        assert not (await self.ask(Prepare, run, cancel=RESTART, for_sigterm=False)).refusal
        await self.ask(End, run, cancel=RESTART)
        await self.ended(run)

    async def start(self, run, restart=RESTART, **fields):
        return await self.ask(StartAgain, run, cancel=restart, **fields)

    async def verdict(self, run, restart=RESTART, timeout=20, **fields):
        async def probe():
            answer = await self.ask(CheckResume, run, cancel=restart, **fields)
            assert answer.relaunch, answer
            return answer.relaunch if answer.relaunch.verdict else None

        return await until(probe, timeout, what=lambda: self.log[-2000:])

    async def restart(self, run, restart=RESTART, timeout=20):
        """Stop the run, start it again, and return the verdict."""
        await self.kill(run)
        answer = await self.start(run, restart)
        assert answer.relaunch, answer
        return await self.verdict(run, restart, timeout)

    @property
    def log(self):
        return "".join(path.read_text(errors="replace") for path in self.folder.glob("*.log"))

    @property
    def starts(self):
        """The arguments of each start of the trainer."""
        lines = (self.folder / "out" / ".starts").read_text().splitlines()
        return [shlex.join(json.loads(line)) for line in lines]

    @property
    def saves(self):
        return sorted(name for name in os.listdir(self.folder / "out") if name[0] != ".")  # noqa: PTH208


class RemoteNode(Node):
    """A node whose collector is a process of its own."""

    def collector_command(self):
        module = "tests.standins.asked_collector"
        return [sys.executable, "-m", module, str(self.folder), str(self.state_dir)]

    def collect(self):
        log = self.folder / "collector.txt"
        self.collector = self.children.start(self.collector_command(), cwd=ROOT, log=log)

    async def stop_collecting(self):
        self.collector.kill()
        self.collector.wait()

    def events_of(self, kind, run=None):
        with suppress(FileNotFoundError):
            lines = (self.folder / "events.jsonl").read_text().split("\n")[:-1]
            self.events = list(map(parse_event, lines))
        return super().events_of(kind, run)

    async def _connect(self):
        with suppress(OSError):
            return await asyncio.open_unix_connection(self.folder / "collector.sock")

    async def ask(self, kind, run, **fields):
        """Returns None if the collector dies before it has answered."""
        reader, writer = await until(self._connect, 60)
        with closing(writer), suppress(ConnectionError):
            writer.write(
                f"{kind(id='r1', run=run, expires=1e12, **fields).model_dump_json()}\n".encode()
            )
            answer = await reader.read()
            return Answer.model_validate_json(answer) if answer else None
