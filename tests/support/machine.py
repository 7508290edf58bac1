"""The `machine` fixture: this machine as a GPU node, with a real bot and real trainers."""

import shlex
import sys

import psutil
import pytest

from tests.standins.nvml import Gpu, Process
from tests.support.processes import until
from tests.support.serve import STANDINS, Served


class Machine:
    """One node with stand-in GPUs, on which real processes run."""

    def __init__(self, children, nvml, folder):
        self.children, self.nvml, self.folder = children, nvml, folder
        self.place()

    async def serve(self, settings=None, *options):
        return await Served(self.children, self.folder, settings, self.nvml.env).start(*options)

    def place(self, *gpus):
        """Put processes on the GPUs. Each argument is one GPU's pids. One more GPU stays free."""
        busy = [
            Gpu(util=97, power_w=600, processes=[Process(pid, 20_000) for pid in pids])
            for pids in gpus
        ]
        self.nvml.set([*busy, Gpu()])

    def command(self, script, options):
        return f"{shlex.join([sys.executable, str(STANDINS / script)])} {options}"

    def start(self, script, options, log="train.log", **more):
        """Start a stand-in trainer with no launcher, and send its output to `log`."""
        command = f"exec {self.command(script, options)}"
        return self.children.start(command, log=self.folder / log, cwd=self.folder, **more)

    async def below(self, parent, count=1, script="_train.py"):
        """The pids of the topmost processes under `parent` that run the script."""

        def runs_it(process):
            return any(word.endswith(script) for word in process.cmdline()[1:3])

        def probe():
            try:
                every = psutil.Process(parent.pid).children(recursive=True)
                found = [p.pid for p in every if runs_it(p) and not p.name().startswith("bash")]
                found = [pid for pid in found if psutil.Process(pid).ppid() not in found]
            except psutil.Error:
                return None
            return found if len(found) == count else None

        return await until(probe, 90)


@pytest.fixture
def machine(children, nvml, tmp_path):
    return Machine(children, nvml, tmp_path)
