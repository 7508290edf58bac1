"""A process takes a while to exit, and shows no command line or environment meanwhile."""

import subprocess
import sys

from collectors.events import Gpu, GpuProcess
from collectors.runs.tracker import RunTracker


def test_a_run_keeps_its_description_while_it_exits(children):
    script = "import time; data = b'x' * 2**29; print(flush=True); time.sleep(600)"
    child = children.start(
        [sys.executable, "-c", script], env={"GPUWARD_RUN_NAME": "big"}, stdout=subprocess.PIPE
    )
    child.stdout.readline()
    tracker = RunTracker("gpu1", in_jobs=False)
    gpus = [Gpu(index=0, processes=[GpuProcess(pid=child.pid, mem_mib=9000)])]
    seen = set()
    while runs := tracker.update(gpus, 0).runs:
        seen |= {(run.name, run.interactive) for run in runs.values()}
        child.kill()
    assert seen == {("big", False)}
