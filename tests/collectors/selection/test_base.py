"""What a collector follows when a real Slurm job's training reaches a GPU."""

import asyncio
import shutil
import time

import psutil
import pytest

from collectors.agent import Agent
from collectors.config import CollectorSettings
from collectors.events import Gpu, GpuProcess, Health
from collectors.gpus.source import Sample
from collectors.host.processes import read_process
from tests.support.processes import until
from tests.support.serve import STANDINS

pytestmark = pytest.mark.heavy


class OneGpu:
    def __init__(self):
        self.pids = []

    async def sample(self):
        processes = [GpuProcess(pid=pid, mem_mib=1000) for pid in self.pids]
        gpu = Gpu(index=0, uuid="GPU-0", processes=processes)
        return Sample(health=Health(state="ok"), gpus=[gpu])


@pytest.mark.parametrize("redirection", ["", "> own.log 2>&1"])
async def test_a_training_that_crashes_before_its_first_read_has_its_jobs_log(
    slurm, tmp_path, monkeypatch, redirection
):
    for name, value in slurm.env.items():
        monkeypatch.setenv(name, value)
    events, gpus = [], OneGpu()

    async def publish(event):
        events.append(event)
        # A run's files are first read after its description has been published.
        if event.type == "run" and not event.before_gpus:
            (slurm.folder / "go").touch()
            await until(lambda: read_process(event.pids[0]) is None)

    async def sample_until(condition):
        async with asyncio.timeout(60):
            while not (found := list(filter(condition, events))):
                await agent.sample()
                await asyncio.sleep(0.1)
        return found[0]

    agent = Agent(CollectorSettings(node="gpu1"), tmp_path, gpus, publish, time.time)
    toy = shutil.copy(STANDINS / "toy_train.py", slurm.folder)
    script = f"/usr/bin/python3 {toy} --wait_for go --crash_at 3 {redirection}"
    slurm.submit(script, "-w", "gpu1", "--gres=gpu:1", "-o", "job.log")
    log = str(slurm.folder / ("own.log" if redirection else "job.log"))
    job = await sample_until(lambda event: event.type == "run" and log in event.logs)
    gpus.pids = [(await until(psutil.Process(job.pids[0]).children))[0].pid]

    end = await sample_until(lambda event: event.type == "run_ended" and event.run != job.run)
    assert (end.outcome, end.error.kind) == ("failed", "cuda_oom")
    assert [e.step for e in events if e.type == "progress" and e.run == end.run] == [3]
