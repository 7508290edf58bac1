"""Measure how long `gpuward --help` takes: python -m benchmarks.start_up"""

import statistics
import subprocess
import time

from benchmarks import measure
from tests.support.serve import BIN

seconds = []
for _ in range(20):
    began = time.perf_counter()
    subprocess.run([BIN / "gpuward", "--help"], check=True, stdout=subprocess.DEVNULL)
    seconds.append(time.perf_counter() - began)
median = statistics.median(seconds)
print(
    f"gpuward --help: median {median:.3f} s ({measure.verdict(median <= 0.3)}), "
    f"longest {max(seconds):.3f} s; {measure.machine()}"
)
