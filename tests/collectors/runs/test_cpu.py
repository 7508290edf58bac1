import subprocess
import sys
import time

import pytest

from collectors.host.processes import read_stat
from collectors.runs.cpu import CpuMeter

# At each line it starts a helper, which works for a moment and then stays.
RANK = """
import subprocess, sys, threading
helper = "import time\\nwhile time.process_time() < 0.2: pass\\nprint(flush=True); time.sleep(60)"
def serve():
    for _ in sys.stdin:
        subprocess.Popen([sys.executable, "-c", helper])
print(flush=True)
"""


@pytest.mark.parametrize(
    ("starter", "seen_after_s"),
    [
        pytest.param("serve()", 10, id="main-thread"),
        pytest.param("threading.Thread(target=serve).start()", 30, id="another-thread"),
    ],
)
def test_a_helpers_work_counts_as_its_ranks(children, starter, seen_after_s):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rank, meter = children.start([sys.executable, "-c", RANK + starter], **pipes), CpuMeter()

    def worked_s(now, since):
        meter.begin_sample(now)
        return (meter.cores(read_stat(rank.pid), ()) or 0) * (time.monotonic() - since)

    rank.stdout.readline()
    assert worked_s(0, 0) == 0
    # Once a thread is known to start helpers, its next is seen at once.
    for now in (seen_after_s, seen_after_s + 10):
        since = time.monotonic()
        print(file=rank.stdin, flush=True)
        rank.stdout.readline()
        assert worked_s(now, since) > 0.1
