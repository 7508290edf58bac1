"""Time a policy's restart of a real Trainer that hangs: python -m benchmarks.restarts

It needs `make trainers`, and root and Slurm for `--slurm`. The GPU is a stand-in, which shows a
hung collective once the trainer falls silent. All settings but `cancel.grace` are the defaults.
"""

import argparse
import asyncio
import re
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks import measure
from collectors.config import CollectorSettings
from tests.support.clusters import running_slurm
from tests.support.processes import Children, until
from tests.support.restart_lab import restart_lab

HANG_AT, SAVED_STEP = 130, 100
TRAINER = "--max_steps 1000 --save_steps 50 --step_seconds 0.3"
MOMENTS = ("Alert", "Started again", "First new step", '"Resumed" posted')


async def trial(cluster, children, folder):
    """Return the seconds from the hang to each of `MOMENTS`."""
    interval_s = CollectorSettings().interval
    settings = {"cancel.grace": 0}
    async with restart_lab(cluster, children, folder, settings, interval_s=interval_s) as lab:
        lab.train_for_real(TRAINER, HANG_AT, GPUWARD_AUTO_RESTART="stall")
        await until(lambda: f" {HANG_AT}/1000" in lab.logs, 600)
        hung_at, old = time.monotonic(), lab.trainers()
        first_step = f" {SAVED_STEP + 1}/1000"
        seen = lab.logs.count(first_step)
        probes = (
            lambda: "has stalled" in lab.bot.output,
            lambda: set(lab.trainers()) - set(old),
            lambda: lab.logs.count(first_step) > seen,
            lambda: re.search("has resumed", lab.bot.output),
        )
        times = []
        for probe in probes:
            await until(probe, 900, what=lambda: lab.bot.output)
            times.append(time.monotonic() - hung_at)
        return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3, help="how many hangs")
    parser.add_argument("--slurm", action="store_true", help="run the trainer as a Slurm job")
    options = parser.parse_args()
    rows = []
    for _ in range(options.count):
        with (
            tempfile.TemporaryDirectory() as folder,
            running_slurm() if options.slurm else nullcontext() as cluster,
            Children() as children,
        ):
            rows.append(asyncio.run(trial(cluster, children, Path(folder))))
    for name, times in zip(MOMENTS, zip(*rows, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.0f} s ({min(times):.0f} to {max(times):.0f})")
    print(f"{options.count} hangs, with no grace period; {measure.machine()}")


if __name__ == "__main__":
    main()
