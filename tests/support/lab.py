"""A bot on a head node, and collectors with stand-in GPUs on a real cluster's nodes."""

import shutil
import socket
from functools import partial

import psutil

from tests.standins.nvml import Gpu, NvmlStandIn, Process
from tests.support.processes import until
from tests.support.serve import BIN, STANDINS, Served, write_config


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Lab:
    """A bot and its collectors, running as real processes on a test cluster."""

    def __init__(self, cluster, children, folder, interval_s=0.25):
        self.cluster, self._children, self._folder = cluster, children, folder
        self._interval_s = interval_s
        self.toy = f"/usr/bin/python3 {shutil.copy(STANDINS / 'toy_train.py', cluster.folder)}"
        self.collectors, self._drivers, self._address = {}, {}, free_address()

    async def start(self, settings=None, *, collectors=1, program=("gpuward",)):
        """Start `program` as the bot, and a collector on each of the first `collectors` nodes."""
        head = {"collector.node": "head", "server.listen": self._address, "server.token": "secret"}
        head |= {"collector.interval": self._interval_s}
        settings = head | (settings or {})
        self.bot = Served(self._children, self._folder, settings, self.cluster.env)
        await self.bot.start(program=program)
        for node in self.cluster.nodes[:collectors]:
            self._drivers[node] = NvmlStandIn(self._folder / node)
            self.place(node)
            self.collect(node)
        # A toy trainer can crash within seconds, which is less than a collector may take to start.
        for node in self.collectors:
            await until(partial(self.statuses, node), 60, what=lambda: self.bot.output)
        return self

    def collect(self, node, program=("gpuward-collector",)):
        folder = self._folder / node
        own = {"node": node, "bot_url": f"http://{self._address}", "token": "secret"}
        own |= {"interval": self._interval_s, "state_dir": folder}
        config = write_config(folder / "c.toml", {f"collector.{k}": v for k, v in own.items()})
        self.collectors[node] = self._children.start(
            [BIN / program[0], *program[1:], "--config", config],
            log=folder / "collector.log",
            env=self.cluster.env | self._drivers[node].env,
        )

    async def statuses(self, node):
        return [gpu["status"] for gpu in await self.bot.get("/v1/gpus") if gpu["node"] == node]

    def place(self, node, *gpus):
        """Put processes on a node's stand-in GPUs. Each further argument is one GPU's pids."""
        busy = [Gpu(util=97, power_w=600, processes=[*map(Process, pids)]) for pids in gpus]
        self._drivers[node].set([*busy, *[Gpu()] * (4 - len(busy))])

    async def ranks_of(self, job, count=1):
        """The trainer processes of one of this cluster's jobs."""

        def is_rank(process):
            try:
                variables, argv = process.environ(), process.cmdline()
                array = "{}_{}".format(*map(variables.get, _ARRAY_VARIABLES))
                return (
                    process.cwd().startswith(str(self.cluster.folder))
                    and job in (variables.get("SLURM_JOB_ID"), variables.get("JOB_ID"), array)
                    and "python" in argv[0]
                    and any(word.endswith("_train.py") for word in argv[1:3])
                    and process.parent().cmdline() != argv
                )
            except (psutil.Error, IndexError):
                return False

        def probe():
            found = list(filter(is_rank, psutil.process_iter()))
            return found if len(found) == count else None

        return await until(probe, 60)

    async def place_job(self, job, ranks=1):
        found = await self.ranks_of(job, ranks)
        for node in self.collectors:
            here = [p for p in found if p.environ().get("SLURMD_NODENAME", node) == node]
            self.place(node, *([each.pid] for each in here))
        return found


_ARRAY_VARIABLES = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
