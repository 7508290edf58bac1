"""The demo's child processes, and the simulated GPUs that they are said to be on."""

import random
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from collectors.events import Gpu, GpuProcess, Health
from collectors.gpus.source import Sample

_GPUS = 4
_MEMORY_MIB = 24_000
_HUNG_S = 1.0


@dataclass(frozen=True)
class _Actor:
    process: subprocess.Popen[bytes]
    gpu: int
    log: Path

    @property
    def hung(self) -> bool:
        about = self.log.stat()
        return about.st_size > 0 and time.time() - about.st_mtime > _HUNG_S


class Stage:
    """A `GpuSource`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._actors: list[_Actor] = []
        shutil.copy(Path(__file__).with_name("trainer.py"), folder / "train.py")

    def start(self, name: str, gpu: int, *options: str) -> None:
        command = [sys.executable, "-I", "train.py", "--run_name", name, "--output_dir", name]
        log = self._folder / f"{name}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*command, *options],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the demo, which then cleans up
            )
        self._actors.append(_Actor(process, gpu, log))

    async def sample(self) -> Sample:
        return Sample(health=Health(state="ok"), gpus=[self._gpu(index) for index in range(_GPUS)])

    def _gpu(self, index: int) -> Gpu:
        here = [each for each in self._actors if each.gpu == index and each.process.poll() is None]
        util, power_w = (random.randint(88, 99), random.gauss(560, 30)) if here else (0, 70)
        if here and all(each.hung for each in here):
            util, power_w = 100, random.gauss(125, 0.5)  # as in a hung collective
        return Gpu(
            index=index,
            uuid=f"GPU-simulated-{index}",
            name="Simulated GPU",
            util=util,
            mem_used_mib=_MEMORY_MIB * len(here),
            mem_total_mib=81_920,
            power_w=power_w,
            power_limit_w=700,
            processes=[GpuProcess(pid=each.process.pid, mem_mib=_MEMORY_MIB) for each in here],
        )

    async def close(self) -> None:
        for actor in self._actors:
            actor.process.kill()
            actor.process.wait()
