"""Crash-consistency trials: a real bot cancels real writers, which then load what is left."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from bot.config import ServerSettings
from bot.http.client import connect
from tests.standins.nvml import Gpu, NvmlStandIn, Process
from tests.support.cancel_plans import Plan
from tests.support.processes import Children, until
from tests.support.serve import Served

_WRITERS_ENV = {
    "KERAS_BACKEND": "torch",
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
_CHECKPOINT = re.compile(r"^Checkpoint: (\S+)(?: \(step (\d+))?", re.MULTILINE)


@dataclass
class Trial:
    """What came of one plan."""

    plan: Plan
    folder: Path
    message: str = ""  # gpuward's last
    step_at_request: int = 0
    stop_s: float | None = None  # from the request to the run's end; None if it never stopped
    false_save: str | None = None  # why "Saved" was not true
    unloadable: str | None = None  # why the writer could not resume

    @property
    def saved(self):
        return self.message.startswith("Saved")

    @property
    def faults(self):
        found = []
        if self.false_save:
            found.append(f'false "Saved": {self.false_save}')
        if self.unloadable:
            found.append(f"left unloadable: {self.unloadable}")
        if self.stop_s is None:
            found.append("never stopped")
        elif not self.saved:
            found.append("stopped without a save")
        return found

    def __str__(self):
        heading = f"{self.plan}, requested at step {self.step_at_request}, in {self.folder}"
        said = [f"> {line}" for line in self.message.splitlines()]
        return "\n    ".join([heading, *self.faults, *said])


def load_fault(loaded):
    """Why a checkpoint cannot be resumed from, or None."""
    if "error" in loaded:
        return f"{loaded['path']} does not load: {loaded['error']}"
    if len(loaded["steps"]) != 1:
        return f"{loaded['path']} mixes steps {loaded['steps']}"
    return None


def save_fault(loaded, reported_step, lowest_step):
    """Why the checkpoint that gpuward named is not the save that it promised, or None."""
    if loaded is None:
        return "no checkpoint was named"
    if fault := load_fault(loaded):
        return fault
    (step,) = loaded["steps"]
    if reported_step not in (None, step):
        return f"{loaded['path']} holds step {step}, not the reported {reported_step}"
    if step < lowest_step:
        return f"{loaded['path']} holds step {step}, which was saved before the request"
    return None


class Writers:
    """The fork server, from which each training and each load starts."""

    def __init__(self, children, log):
        self._log, self._turn = log, asyncio.Lock()
        self._server = children.start(
            [sys.executable, "-m", "tests.standins.writers.server", "_" * 200],
            log=log,
            env=_WRITERS_ENV,
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    async def train(self, trial):
        argv = ["python", f"train_{trial.plan.number}.py"]
        argv += ["--output_dir", "out"] if trial.plan.names_output_dir else []
        argv += ["--enable_jit_checkpoint"] if trial.plan.saves_on_sigterm else []
        return psutil.Process(await self._fork(trial, task="train", argv=argv, log="train.log"))

    async def load(self, trial, named):
        """What the `named` checkpoint and the newest one hold, under those two keys."""
        argv, result = ["python", "load.py"], trial.folder / "loaded.json"
        await self._fork(trial, task="load", argv=argv, log="../load.log", named=named)
        await until(
            lambda: result.exists() and result.stat().st_size,
            120,
            what=(trial.folder / "load.log").read_text,
        )
        return json.loads(result.read_text())

    async def _fork(self, trial, **request):
        request |= {"cwd": str(trial.folder / "run"), "plan": asdict(trial.plan)}
        async with self._turn:
            self._server.stdin.write(f"{json.dumps(request)}\n".encode())
            self._server.stdin.flush()
            pid = await asyncio.to_thread(self._server.stdout.readline)
        if not pid:
            raise RuntimeError(f"The fork server has exited:\n{self._log.read_text()}")
        return int(pid)


class Node:
    """One machine with a stand-in GPU for each trial that runs at a time."""

    def __init__(self, nvml, gpus):
        self._nvml, self._pids = nvml, [None] * gpus
        self._publish()

    async def hold_gpu(self, trainer):
        """List the trainer on a free GPU until it ends, and return the time at which it did."""
        index = self._pids.index(None)
        self._pids[index] = trainer.pid
        self._publish()
        while trainer.is_running():
            await asyncio.sleep(0.1)
        self._pids[index] = None
        self._publish()
        return time.monotonic()

    def _publish(self):
        self._nvml.set(
            [Gpu(util=97, processes=[Process(pid, 20_000)]) if pid else Gpu() for pid in self._pids]
        )


class Harness:
    """Carries out trials against one bot."""

    def __init__(self, client, writers, node, timeout_s):
        self._client, self._writers, self._node, self._timeout_s = client, writers, node, timeout_s

    async def carry_out(self, trial):
        (trial.folder / "run").mkdir(parents=True)
        trainer = await self._writers.train(trial)
        ended = asyncio.create_task(self._node.hold_gpu(trainer))
        button = await self._await_moment(trial, trainer)
        # A save that is being written in the background at the request counts as the next one.
        trial.step_at_request, lowest_step = _progress(trial)
        requested = time.monotonic()
        await self._cancel(trial, trainer, button)
        await asyncio.wait([ended], timeout=1)
        if ended.done():
            trial.stop_s = ended.result() - requested
        else:
            (trial.folder / "stop").touch()  # it exits between saves, so this damages nothing
            await asyncio.wait_for(ended, 120)

        named = _CHECKPOINT.search(trial.message) if trial.saved else None
        loaded = await self._writers.load(trial, named and named[1])
        if trial.saved:
            reported_step = int(named[2]) if named and named[2] else None
            trial.false_save = save_fault(loaded.get("named"), reported_step, lowest_step)
        if "newest" in loaded:
            trial.unloadable = load_fault(loaded["newest"])
        elif trial.step_at_request > trial.plan.save_steps:
            trial.unloadable = "it has no checkpoint"

    async def _await_moment(self, trial, trainer):
        """Wait for the planned moment of the request, and return the button to press."""
        plan, log = trial.plan, trial.folder / "run" / "train.log"
        label = "Save and cancel" if plan.saves_on_sigterm else "Cancel after next checkpoint"

        async def offered():
            card = (await self._client.command("cancel", f"gpu1:{trainer.pid}")).card
            return next((each for each in card.buttons if each.label == label), None)

        def has_reached_step():
            if not trainer.is_running():
                raise RuntimeError(f"The training of {plan} has crashed:\n{log.read_text()}")
            return _progress(trial)[0] >= plan.request_step

        await until(has_reached_step, 120, what=log.read_text)
        await asyncio.sleep(plan.delay_s)
        return await until(offered, 60, what=lambda: f"no {label} for {plan}: {log.read_text()}")

    async def _cancel(self, trial, trainer, button):
        """Press the button, and keep the message that the cancel ends or times out with."""
        reply = await self._client.press(button)
        if reply.cancel:
            try:
                reply = await asyncio.wait_for(self._client.outcome(reply.cancel), self._timeout_s)
            except TimeoutError:
                reply = await self._client.command("cancel", f"gpu1:{trainer.pid}")
        trial.message = "\n".join([reply.card.title, *reply.card.lines])
        for call_off in (each for each in reply.card.buttons if each.label == "Call it off"):
            await self._client.press(call_off)


def _progress(trial):
    """The training's true step, and the step of a save in the background or else the same again."""
    with suppress(FileNotFoundError):
        return tuple(map(int, (trial.folder / "progress").read_text().split()))
    return 0, 0


async def run_trials(plans, folder, *, at_once, timeout_s=60, on_end=lambda trial: None):
    """Carry out the plans under one `gpuward serve`. Only a trial with a fault keeps its files."""
    trials = [Trial(plan, folder / f"trial-{plan.number}") for plan in plans]
    waiting = iter(trials)

    async def work(harness):
        for trial in waiting:
            await harness.carry_out(trial)
            if not trial.faults:
                shutil.rmtree(trial.folder)
            on_end(trial)

    with Children() as children:
        writers, nvml = Writers(children, folder / "writers.log"), NvmlStandIn(folder / "nvml")
        node = Node(nvml, at_once)
        bot = await Served(children, folder, {"collector.interval": 0.5}, nvml.env).start()
        server = ServerSettings(state_dir=bot.state_dir)
        async with connect(server) as client, asyncio.TaskGroup() as workers:
            for _ in range(at_once):
                workers.create_task(work(Harness(client, writers, node, timeout_s)))
    return trials
