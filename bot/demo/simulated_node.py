"""Runs the demo's toy trainers, and simulates the GPUs that they appear to use."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from collectors.events import Gpu, GpuProcess, Health
from collectors.gpus.source import Sample
from collectors.host.processes import ProcessId, read_process, send_signal

_GPU_COUNT = 4
_TRAINER_MEMORY_MIB = 24_000
_HUNG_AFTER_S = 1.0


@dataclass(frozen=True)
class _Trainer:
    """A toy trainer's first process, the index of its simulated GPU, and its log."""

    process: subprocess.Popen[bytes]
    gpu: int
    log: Path

    @property
    def running(self) -> ProcessId | None:
        """The process that is training now, which after a restart is not the first one."""
        self.process.poll()  # reaps it
        pid_file = self.log.with_suffix(".pid")
        pid = pid_file.read_text() if pid_file.exists() else ""
        process = read_process(int(pid)) if pid else None
        # The pid may have been reused by a process that is not the demo's.
        is_ours = process and process.environ.get("DEMO_PID") == str(os.getpid())
        return process.id if process and is_ours else None

    @property
    def hung(self) -> bool:
        """Whether the trainer has written to its log, and has since stopped writing."""
        stat = self.log.stat()
        return stat.st_size > 0 and time.time() - stat.st_mtime > _HUNG_AFTER_S


class SimulatedNode:
    """A `GpuSource` whose readings are made up from the state of the trainers that it started."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._trainers: list[_Trainer] = []
        shutil.copy(Path(__file__).with_name("trainer.py"), folder / "train.py")

    def start(self, name: str, gpu: int, *options: str) -> None:
        """Start a trainer on the GPU with index `gpu`. `options` are added to its command line."""
        command = [sys.executable, "-I", "train.py", "--run_name", name, "--output_dir", name]
        variables = {"DEMO_PID": str(os.getpid()), "GPUWARD_RESUME_ARGS": "--resume {checkpoint}"}
        log = self._folder / f"{name}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*command, *options],
                cwd=self._folder,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                # Ctrl-C must reach only the demo, which then kills the trainers.
                start_new_session=True,
            )
        self._trainers.append(_Trainer(process, gpu, log))

    async def sample(self) -> Sample:
        gpus = [self._gpu(index) for index in range(_GPU_COUNT)]
        return Sample(health=Health(state="ok"), gpus=gpus)

    def _gpu(self, index: int) -> Gpu:
        running = {
            process.pid: trainer
            for trainer in self._trainers
            if trainer.gpu == index and (process := trainer.running)
        }
        if not running:
            util, mem_util, power_w = 0, 0, 70.0
        elif all(trainer.hung for trainer in running.values()):
            # A hung collective operation shows full utilisation with no memory traffic.
            util, mem_util, power_w = 100, 0, random.gauss(125, 0.5)
        else:
            util, mem_util = random.randint(88, 99), random.randint(40, 55)
            power_w = random.gauss(560, 30)
        return Gpu(
            index=index,
            uuid=f"GPU-simulated-{index}",
            name="Simulated GPU",
            util=util,
            mem_util=mem_util,
            mem_used_mib=_TRAINER_MEMORY_MIB * len(running),
            mem_total_mib=81_920,
            power_w=power_w,
            power_limit_w=700,
            processes=[GpuProcess(pid=pid, mem_mib=_TRAINER_MEMORY_MIB) for pid in running],
        )

    async def close(self) -> None:
        """Kill the trainers, and wait for them to exit."""
        for trainer in self._trainers:
            if process := trainer.running:
                send_signal([process], signal.SIGKILL)
            trainer.process.kill()
            trainer.process.wait()
