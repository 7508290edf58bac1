"""Compare `gpuward-collector` with nvitop-exporter, each sampling stand-in GPUs once a second.

Install nvitop-exporter in an environment of its own. Then, from the repository's root:
python -m benchmarks.collector THAT_ENVIRONMENT/bin/python
"""

import argparse
import asyncio
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from benchmarks import measure
from tests.standins.nvml import Gpu, NvmlStandIn, Process
from tests.support.lab import free_address
from tests.support.processes import Children
from tests.support.serve import BIN, Served, write_config

_RUNS, _BYSTANDERS, _WARM_UP_S = 8, 2000, 15
_TRAINER = """
import itertools, random, sys, threading, time
for _ in range(63):  # as CUDA, NCCL and OpenMP start them
    threading.Thread(target=threading.Event().wait, daemon=True).start()
for step in itertools.count(1):
    PRINT
    time.sleep(1 / float(sys.argv[1]))
"""
# What a run prints at each step. In all but the first, the numbers vary in length.
_FORMATS = {
    "plain": """
print(f"epoch 1 | step {step}/100000 | loss {2 + 1 / step:.4f} | lr 3.0e-04", flush=True)""",
    "dict": """
print({"loss": round(random.uniform(1, 3), 4), "grad_norm": random.uniform(0.5, 3),
    "learning_rate": 5e-5 * (1 - step / 1e5), "epoch": round(step / 1700, 2), "step": step},
    flush=True)""",
    "tqdm": """
print(f"\\rEpoch 1: {step // 50:3}%|{'█' * (step // 500):10}| {step}/5000 "
    f"[{time.strftime('%M:%S')}<16:40, {random.uniform(4, 6):5.2f}it/s, "
    f"loss={random.uniform(1, 3):.3g}]", end="", flush=True)""",
    "logger": """
print(f"{time.strftime('%F %T')},{random.randrange(1000):03} INFO [train.py:88] step={step} "
    f"train_loss={random.uniform(1, 3):.4f} lr=3.0e-04 grad_norm={random.uniform(0, 3):.3f} "
    f"tok/s={random.randrange(9000, 12000)}", flush=True)""",
}
# nvitop-exporter finds its own address by connecting to an outside one, so `connect` is disabled.
_EXPORTER = """
import socket, sys
def refuse(*_): raise OSError
socket.socket.connect = refuse
from nvitop_exporter.cli import main
sys.exit(main())
"""


def cpu_s(pid):
    """CPU time of a process and its children, including those that have exited."""
    while True:
        with suppress(OSError, psutil.Error):  # a tmux client may exit during the count
            return measure.cpu_s(pid) + sum(psutil.Process(pid).cpu_times()[2:4])


def rss_mib(pid):
    """Memory of a process and its lasting children. A tmux client lives for a few milliseconds."""
    readings = []
    while len(readings) < 5:
        with suppress(psutil.Error):
            readings.append(measure.rss_mib(pid))
        time.sleep(0.05)
    return statistics.median(readings)


def own_cpu_s(pid):
    return time.clock_gettime(~pid << 3 | 2)


def start_trainers(children, folder, script, lines_per_s):
    for number in range(_RUNS):
        (home := folder / f"run{number}").mkdir()
        (home / "train.py").write_text(script)
        command = [sys.executable, "train.py", lines_per_s]
        yield children.start(command, log=home / "train.log", cwd=home)


def start_trainers_in_tmux(children, folder, script, lines_per_s, servers):
    """Start each trainer in a pane of its own, and return their pids and the servers'."""
    trainers, server_pids = [], set()
    for number in range(_RUNS):
        (home := folder / f"run{number}").mkdir()
        (home / "train.py").write_text(script)
        command = ["tmux", "-f", os.devnull, "-S", folder / f"tmux{number % servers}", "new", "-dP"]
        command += ["-F", "#{pane_pid} #{pid}", sys.executable, "train.py", lines_per_s]
        client = children.start(command, cwd=home, env={"TMUX": ""}, stdout=subprocess.PIPE)
        trainer, server = map(int, client.communicate()[0].split())
        trainers.append(trainer)
        server_pids.add(server)
    return trainers, server_pids


async def main(exporter_python, seconds, lines_per_s, tmux, log_format, slurmd):
    with tempfile.TemporaryDirectory() as name, Children() as children:
        folder, address, port = Path(name), free_address(), free_address().partition(":")[2]
        children.start(f"for _ in $(seq {_BYSTANDERS}); do sleep 3600 & done; wait")
        driver = NvmlStandIn(folder / "driver")
        if slurmd:  # only its name matters: it makes the collector look for jobs more often
            (folder / "slurmd").symlink_to(shutil.which("sleep"))
            children.start([folder / "slurmd", 3600])
        script = _TRAINER.replace("PRINT", _FORMATS[log_format].strip())
        if tmux:
            trainers, servers = start_trainers_in_tmux(children, folder, script, lines_per_s, tmux)
        else:
            started = start_trainers(children, folder, script, lines_per_s)
            trainers, servers = [trainer.pid for trainer in started], ()
        driver.set([Gpu(util=97, power_w=600, processes=[Process(pid)]) for pid in trainers])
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
        began, before_s = time.monotonic(), {k: cpu_s(pid) for k, pid in pids.items()}
        servers_before_s = sum(map(own_cpu_s, servers))
        await asyncio.sleep(seconds)
        samples, costs_ms, memory_mib = time.monotonic() - began, {}, {}
        for program, pid in pids.items():
            costs_ms[program] = (cpu_s(pid) - before_s[program]) / samples * 1000
            memory_mib[program] = rss_mib(pid)
            print(f"{program}: {costs_ms[program]:.1f} ms a sample, {memory_mib[program]:.1f} MiB")
        if tmux:
            servers_ms = (sum(map(own_cpu_s, servers)) - servers_before_s) / samples * 1000
            print(f"The tmux servers, which also draw the output: {servers_ms:.1f} ms a sample")
        ratio = costs_ms["gpuward-collector"] / costs_ms["nvitop-exporter"]
        target = 1 if tmux or slurmd else 0.8
        print(f"That is {ratio:.2f} times the exporter's CPU, against a target of {target}")
        print(
            f"CPU {measure.verdict(ratio <= target)}, "
            f"memory {measure.verdict(memory_mib['gpuward-collector'] <= 80)}; " + measure.machine()
        )
        await check_that_both_worked(bot, port, min_step=seconds * lines_per_s)


async def check_that_both_worked(bot, port, min_step):
    if sum((run["step"] or 0) > min_step for run in await bot.get("/v1/runs")) != _RUNS:
        sys.exit("The collector did not follow every run's log.")
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        if "train.py" not in await response.text():
            sys.exit("nvitop-exporter did not see the runs.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exporter_python")
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--lines-per-s", type=float, default=1, help="in each run's log")
    parser.add_argument(
        "--tmux", type=int, nargs="?", const=1, metavar="SERVERS", help="run them in tmux panes"
    )
    parser.add_argument("--log-format", choices=_FORMATS, default="plain")
    parser.add_argument("--slurmd", action="store_true", help="as on a node where slurmd runs")
    asyncio.run(main(**vars(parser.parse_args())))
