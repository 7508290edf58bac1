"""What real processes write to files, and the CPU that a run's helpers use."""

import os
import subprocess
import sys
import time

import pytest

from collectors.events import Gpu, GpuProcess
from collectors.runs.tracker import RunTracker
from tests.support.processes import needs_module

MB = 10**6
# It runs each line of its input, and answers on the descriptor that its argument names.
RANK = """
import os, pty, socket, subprocess, sys, tempfile, threading, time, warnings
MB = 10**6
def work(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: pass
def in_child(job, *, stay):
    done, tell = os.pipe()
    if (pid := os.fork()) == 0:
        job(); os.write(tell, b"."); time.sleep(600 * stay); os._exit(0)
    os.read(done, 1)
    if not stay: os.waitpid(pid, 0)
    return pid
def save(path="model.pt"):
    with open(path, "wb") as file: file.write(bytes(20 * MB))
def drain(fd):
    while os.read(fd, MB): pass
def flood(reader, writer):
    threading.Thread(target=drain, args=(reader,), daemon=True).start()
    for _ in range(300): os.write(writer, b"x" * 10_000)
for line in sys.stdin:
    exec(line)
    work(0.02)
    os.write(int(sys.argv[1]), f"{globals().get('answer', os.getpid())}\\n".encode())
"""


class Run:
    def __init__(self, folder, children):
        reader, writer = os.pipe()
        (folder / "train.py").write_text(RANK)
        self._process = children.start(
            [sys.executable, "train.py", writer],
            log=folder / "train.log",
            cwd=folder,
            stdin=subprocess.PIPE,
            pass_fds=[writer],
        )
        os.close(writer)
        self._answers = os.fdopen(reader)
        self._tracker = RunTracker("gpu1", in_jobs=False)
        self.on_gpus = [self.do("print('started', flush=True)")]

    def do(self, line):
        self._process.stdin.write(f"{line}\n".encode())
        self._process.stdin.flush()
        return int(self._answers.readline())

    def sample(self):
        gpu = Gpu(index=0, processes=[GpuProcess(pid=pid, mem_mib=9000) for pid in self.on_gpus])
        return self._tracker.update([gpu], time.time()).activity[0]

    def during(self, line):
        """The activity over one line, and the helpers' CPU seconds in it."""
        began = time.monotonic()
        self.sample()
        self.do(line)
        activity = self.sample()
        return activity, activity.helper_cores * (time.monotonic() - began)

    def close(self):
        self._answers.close()


@pytest.fixture
def run(tmp_path, children):
    yield (made := Run(tmp_path, children))
    made.close()


def test_the_first_sample_knows_nothing(run):
    first = run.sample()
    assert (first.written_bytes, first.helper_cores, first.waiting_in) == (None, None, None)


@pytest.mark.parametrize(
    "line",
    [
        "save()",
        "in_child(save, stay=True)",
        "in_child(save, stay=False)",
        "file = tempfile.NamedTemporaryFile(dir='/dev/shm', delete=False); os.unlink(file.name); "
        "file.write(bytes(20 * MB))",
        pytest.param(
            "import torch; torch.save(torch.zeros(5 * MB), 'model.pt')",
            marks=[pytest.mark.heavy, needs_module("torch")],
        ),
    ],
)
def test_a_save_is_counted_once(run, line):
    assert run.during(line)[0].written_bytes == pytest.approx(20 * MB, rel=0.05)
    assert run.during("pass")[0].written_bytes < 1000


@pytest.mark.parametrize(
    "line",
    [
        "for n in range(3000): warnings.warn(f'{n:1000}')",
        "for n in range(3000): print(f'{n:1000}', flush=True)",
        "flood(*os.pipe())",
        "flood(*pty.openpty())",
        "ends = socket.socketpair(); flood(*(end.fileno() for end in ends))",
        "open(os.devnull, 'wb').write(bytes(20 * MB))",
    ],
)
def test_output_pipes_and_sockets_are_not_counted(run, line):
    assert run.during(line)[0].written_bytes < 10_000


def test_a_heartbeat_counts_as_its_own_size_and_not_as_the_pages_that_it_dirties(run):
    run.do("save('run.db'); file = open('run.db', 'r+b', 0); os.fsync(file.fileno())")
    beats = "for _ in range(5): os.pwrite(file.fileno(), b'beat', 5 * MB); os.fsync(file.fileno())"
    assert run.during(beats)[0].written_bytes < 1000


def test_a_helper_that_ends_does_not_repeat_its_past(run):
    run.do("helper = in_child(lambda: (save(), work(0.3)), stay=True)")
    ending = "os.kill(helper, 9); os.waitid(os.P_PID, helper, os.WEXITED | os.WNOWAIT)"
    for line in (ending, "os.waitpid(helper, 0)"):
        activity, helpers_s = run.during(line)
        assert activity.written_bytes < 1000
        assert helpers_s < 0.15


@pytest.mark.parametrize("stay", [True, False])
def test_a_ranks_helper_is_measured_apart_from_the_rank(run, stay):
    assert run.during(f"in_child(lambda: work(0.2), stay={stay})")[1] > 0.1
    activity, _ = run.during("work(0.1)")
    assert activity.ranks[0].cpu_cores > 0
    assert activity.helper_cores == 0


def test_a_parents_other_children_are_helpers(run):
    run.on_gpus = [run.do("answer = in_child(int, stay=True)")]
    activity, helpers_s = run.during("in_child(lambda: (save(), work(0.2)), stay=True)")
    assert [(rank.pid, rank.cpu_cores) for rank in activity.ranks] == [(run.on_gpus[0], 0)]
    assert helpers_s > 0.1
    assert activity.written_bytes > 19 * MB
