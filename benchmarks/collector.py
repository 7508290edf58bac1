"""`gpuward-collector` beside nvitop-exporter, both sampling the stand-in driver once a second.

Install nvitop-exporter in an environment of its own. Then, from the repository's root:
python -m benchmarks.collector THAT_ENVIRONMENT/bin/python
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks import measure
from tests.standins.nvml import Gpu, NvmlStandIn, Process
from tests.support.lab import free_address
from tests.support.processes import Children
from tests.support.serve import BIN, Served, write_config

_RUNS, _BYSTANDERS, _WARM_UP_S = 8, 2000, 15
_TRAINER = """
import itertools, sys, threading, time
for _ in range(63):  # as CUDA, NCCL and OpenMP start them
    threading.Thread(target=threading.Event().wait, daemon=True).start()
for step in itertools.count(1):
    print(f"epoch 1 | step {step}/100000 | loss {2 + 1 / step:.4f} | lr 3.0e-04", flush=True)
    time.sleep(1 / float(sys.argv[1]))
"""
# Left alone, it finds its own address by connecting a socket to one outside.
_EXPORTER = """
import socket, sys
def refuse(*_): raise OSError
socket.socket.connect = refuse
from nvitop_exporter.cli import main
sys.exit(main())
"""


def start_trainers(children, folder, lines_per_s):
    for number in range(_RUNS):
        (home := folder / f"run{number}").mkdir()
        (home / "train.py").write_text(_TRAINER)
        command = [sys.executable, "train.py", lines_per_s]
        yield children.start(command, log=home / "train.log", cwd=home)


async def main(exporter_python, seconds, lines_per_s):
    with tempfile.TemporaryDirectory() as name, Children() as children:
        folder, address, port = Path(name), free_address(), free_address().partition(":")[2]
        children.start(f"for _ in $(seq {_BYSTANDERS}); do sleep 3600 & done; wait")
        driver = NvmlStandIn(folder / "driver")
        trainers = start_trainers(children, folder, lines_per_s)
        driver.set([Gpu(util=97, power_w=600, processes=[Process(t.pid)]) for t in trainers])
        head = {"collector.enabled": False, "server.listen": address, "server.token": "secret"}
        bot = await Served(children, folder, head).start()
        own = {"bot_url": f"http://{address}", "token": "secret", "interval": 1}
        own |= {"state_dir": folder / "collector", "node": "gpu1"}
        config = write_config(folder / "c.toml", {f"collector.{k}": v for k, v in own.items()})
        local = ["--hostname", "gpu1", "--bind-address", "127.0.0.1", "--port", port]
        commands = {
            "gpuward-collector": [BIN / "gpuward-collector", "--config", config],
            "nvitop-exporter": [exporter_python, "-c", _EXPORTER, *local, "--interval", 1],
        }
        pids = {k: children.start(v, env=driver.env, stderr=None).pid for k, v in commands.items()}

        await asyncio.sleep(_WARM_UP_S)
        began, before_s = time.monotonic(), {k: measure.cpu_s(pid) for k, pid in pids.items()}
        await asyncio.sleep(seconds)
        samples, costs_ms = time.monotonic() - began, {}
        for program, pid in pids.items():
            costs_ms[program] = (measure.cpu_s(pid) - before_s[program]) / samples * 1000
            print(f"{program}: {costs_ms[program]:.1f} ms a sample, {measure.rss_mib(pid):.1f} MiB")
        print(
            f"CPU {measure.verdict(costs_ms['gpuward-collector'] <= costs_ms['nvitop-exporter'])}, "
            f"memory {measure.verdict(measure.rss_mib(pids['gpuward-collector']) <= 80)}; "
            + measure.machine()
        )
        await check_that_both_worked(bot, port, least_step=seconds * lines_per_s)


async def check_that_both_worked(bot, port, least_step):
    if sum((run["step"] or 0) > least_step for run in await bot.get("/v1/runs")) != _RUNS:
        sys.exit("The collector did not follow every run's log.")
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        if "train.py" not in await response.text():
            sys.exit("nvitop-exporter did not see the runs.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exporter_python")
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--lines-per-s", type=float, default=1, help="in each run's log")
    asyncio.run(main(**vars(parser.parse_args())))
