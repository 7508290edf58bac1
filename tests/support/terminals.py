"""Real tmux and screen servers on sockets of a test's own, and runs followed in them."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from collectors.events import Gpu, GpuProcess
from collectors.host.processes import read_process
from collectors.run_files.followed import FollowedRuns
from collectors.run_files.locate import ProcessSource
from collectors.runs.tracker import RunTracker
from tests.support.processes import until

# A run that executes each line of Python that the test appends to its file of orders.
PUPPET = """
import os, sys, time
def steps(first, last, total=300):
    for step in range(first, last + 1):
        print(f"step {step}/{total} loss {100 / step:.4f}", flush=True)
name, done = sys.argv[-1], 0
os.umask(0)
def report():
    sys.stdout.flush()
    open(f"{name}.tmp", "w").write(f"{os.getpid()} {done}")
    os.rename(f"{name}.tmp", f"{name}.state")
report()
while True:
    time.sleep(0.01)
    for order in open(f"{name}.orders").read().split("\\n")[done:-1]:
        exec(order)
        done += 1
        report()
"""


def needs_program(*names):
    missing = [name for name in names if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


class Puppet:
    def __init__(self, folder, name="a", python=sys.executable):
        (folder / "train.py").write_text(PUPPET)
        self.command = f"{python} train.py {name}"
        self._orders, self._state = folder / f"{name}.orders", folder / f"{name}.state"
        self._orders.touch()
        self.pid = None

    async def started(self):
        await until(self._state.exists)
        self.pid = int(self._state.read_text().split()[0])
        return self

    async def do(self, order):
        """Have it execute a line of Python, and wait until it has done so or has exited."""
        with self._orders.open("a") as file:
            print(order, file=file)
        count = str(self._orders.read_text().count("\n"))
        await until(lambda: self._state.read_text().split()[1] == count or not self.is_alive())

    def is_alive(self):
        return read_process(self.pid) is not None


class Collector:
    """Follows the given processes as runs, one poll at a time."""

    def __init__(self):
        self.events, self.pids = [], []
        self.runs = FollowedRuns("gpu1", (), self._take, time.time)
        self._tracker, self._ids = RunTracker("gpu1", in_jobs=False), {}

    async def _take(self, events):
        self.events += events

    async def follow(self, *runs):
        self.pids += [run.pid for run in runs]
        await self.poll()

    async def poll(self):
        await asyncio.sleep(0.05)  # a terminal's server takes a moment to read what was printed
        gpu = Gpu(index=0, processes=[GpuProcess(pid=pid, mem_mib=9000) for pid in self.pids])
        runs = self._tracker.update([gpu], time.time()).runs
        self._ids |= {each.pid: key for key, run in runs.items() for each in run.processes}
        self.events += self.runs.update({key: ProcessSource(run) for key, run in runs.items()})
        self.runs.start_reads()
        await asyncio.gather(*(each.reading for each in self.runs.live.values()))

    def of(self, run):
        return self.runs.get(self._ids[run.pid])

    def told(self, run, kind):
        return [e for e in self.events if e.type == kind and e.run == self._ids[run.pid]]

    def reading(self, run):
        return self.of(run).watcher.reading

    async def tail(self, run):
        return await self.of(run).lane.run(self.of(run).watcher.tail)


class _Multiplexer:
    SHELL = "env PS1='ana@box:~$ ' HISTFILE=/dev/null bash --norc"

    def __init__(self, children, folder, prefix=()):
        self._children, self._folder, self._prefix = children, folder, list(prefix)
        self._env = {"LANG": "C.UTF-8", "SHELL": "/bin/sh", "PYTHONUNBUFFERED": "", "TERM": "xterm"}
        self._env |= {"SCREENDIR": str(folder / "screens"), "HOME": str(folder), "TMUX": ""}

    def _run(self, *argv):
        child = self._children.start(
            [*self._prefix, *argv], env=self._env, cwd=self._folder, stdout=subprocess.PIPE
        )
        output = child.communicate(timeout=20)[0].decode()
        assert child.returncode == 0, output
        return output


class Tmux(_Multiplexer):
    def ask(self, *words):
        return self._run("tmux", "-f", os.devnull, "-S", self._folder / "tmux.sock", *words)

    def open(self, command=_Multiplexer.SHELL):
        self.pane = self.ask("new-session", "-dP", "-F", "#{pane_id}", f"exec {command}").strip()

    def type(self, line):
        self.ask("send-keys", "-t", self.pane, "-l", f"{line}\r")

    def resize(self, width):
        self.ask("resize-window", "-t", self.pane, "-x", width)

    @property
    def pid(self):
        return int(self.ask("display-message", "-p", "#{pid}"))


class Screen(_Multiplexer):
    def ask(self, *words):
        return self._run("screen", "-S", self.pid, "-p", "0", "-X", *words)

    def open(self, command=_Multiplexer.SHELL):
        argv = ["screen", "-c", os.devnull, "-DmS", "train", "sh", "-c", f"exec {command}"]
        self.pid = self._children.start([*self._prefix, *argv], env=self._env, cwd=self._folder).pid
        deadline = time.monotonic() + 20
        while not Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def type(self, line):
        self.ask("stuff", line.replace("$", r"\$") + "\r")

    def resize(self, width):
        self.ask("width", "-w", width)
