"""A `Lab` whose stand-in GPUs list its trainers by themselves, as a real driver would."""

import asyncio
import shutil
import sys
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from tests.standins.nvml import Gpu, Process
from tests.support.clusters import SlurmCluster
from tests.support.lab import Lab
from tests.support.serve import STANDINS

_HUNG_AFTER_S = 3


class Workstation:
    """Takes a cluster's place for one machine with no scheduler."""

    nodes = ("gpu1",)

    def __init__(self, folder):
        self.folder, self.env = folder, {"GPUWARD_COLLECTOR__SCHEDULER": "none"}
        folder.mkdir()


class RestartLab(Lab):
    """Starts a trainer that can resume, either bare or as a job."""

    job = None

    @property
    def folder(self):
        return self.cluster.folder

    @property
    def starts(self):
        """How many times `resumable_train.py` has started."""
        return len((self.folder / "out" / ".starts").read_text().splitlines())

    @property
    def logs(self):
        """The text of every log, old or new."""
        found = [*self.folder.glob("*.log"), *self.folder.glob("slurm-*")]
        return "".join(path.read_text() for path in found)

    def train(self, options, **variables):
        """Start `resumable_train.py`, with the variable that says how it resumes."""
        script = shutil.copy(STANDINS / "resumable_train.py", self.folder)
        command = (
            f"/usr/bin/python3 {script} --output_dir out --keep 2 --step_seconds 0.1 {options}"
        )
        self._launch(
            command, "--resume {checkpoint}", f"exec {command} --resume", "nobody", variables
        )

    def train_for_real(self, options, hang_at, **variables):
        """Start a real Trainer, which hangs unless it has resumed."""
        command = f"{sys.executable} {STANDINS / 'hf_train.py'} --output_dir out {options}"
        hanging = f"{command} --hang_at {hang_at}"
        script = f"if [ -d out ]; then {command} --resume; else {hanging}; fi"
        self._launch(hanging, "--resume {checkpoint} --hang_at 0", script, "root", variables)

    def _launch(self, command, resume_args, job_script, job_user, variables):
        if isinstance(self.cluster, Workstation):
            env = {"GPUWARD_RESUME_ARGS": resume_args} | variables
            log = self.folder / "train.log"
            self._children.start(f"exec {command}", log=log, cwd=self.folder, env=env)
        else:
            env = {"GPUWARD_RESUMES": "1"} | variables
            options = ["-r", "y", "-l", "gpu=1", "-o", "job.log"]
            if isinstance(self.cluster, SlurmCluster):
                options = ["--gres=gpu:1", *(["-w", "gpu1"] if len(self.collectors) == 1 else [])]
            self.job = self.cluster.submit(job_script, *options, user=job_user, env=env)

    def trainers(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_trainer = "".join(process.cmdline()[1:2]).endswith("_train.py")
                if is_trainer and process.cwd() == str(self.folder):
                    found.append(process)
        return found

    async def drive(self):
        """Keep the GPUs' readings in step with the trainers. A silent trainer looks hung."""
        shown = {}
        while True:
            gpus = {node: [] for node in self.collectors}
            for process in self.trainers():
                with suppress(psutil.Error, OSError):
                    node = process.environ().get("SLURMD_NODENAME", self.cluster.nodes[0])
                    gpus[node].append(_gpu_of(process))
            for node, busy in gpus.items():
                if shown.get(node) != busy:
                    shown[node] = busy
                    self._drivers[node].set([*busy, *[Gpu()] * (4 - len(busy))])
            await asyncio.sleep(0.2)


def _gpu_of(process):
    written = max(Path(f"/proc/{process.pid}/fd/{n}").stat().st_mtime for n in (1, 2))
    has_trained = written > process.create_time() + 1
    is_hung = has_trained and time.time() - written > _HUNG_AFTER_S
    readings = {"util": 100, "mem_util": 0} if is_hung else {"util": 97, "mem_util": 45}
    return Gpu(power_w=600, processes=[Process(process.pid, 20_000)], **readings)


@asynccontextmanager
async def restart_lab(cluster, children, folder, settings=None, interval_s=0.25, **options):
    """A started `RestartLab`. With no cluster, it is one machine with no scheduler."""
    lab = RestartLab(cluster or Workstation(folder / "work"), children, folder, interval_s)
    await lab.start(settings, **options)
    driver = asyncio.create_task(lab.drive())
    try:
        yield lab
    finally:
        driver.cancel()
