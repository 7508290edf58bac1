"""Real prompts and debuggers on a real terminal, and waits that only look like them."""

import json
import os
import platform
import pty
import select
import socket
import sys
import time
from pathlib import Path

import pytest

from collectors.events import Gpu, GpuProcess
from collectors.runs.tracker import RunTracker
from tests.support.lab import free_address
from tests.support.processes import needs_module, until

PRELUDE = """
import os, select, socket, sys, threading, time
def ready(): os.symlink(str(os.getpid()), f"{os.getpid()}.pid")
def thread(target): threading.Thread(target=target, daemon=True).start()
def tcp():
    global server
    server = socket.create_server(("127.0.0.1", 0))
    return socket.create_connection(server.getsockname())
"""
PDB = "pdb or input()"
# x86-64's numbers for read, pselect6, futex and clock_nanosleep, and aarch64's.
AARCH64 = {"0": "63", "270": "72", "202": "98", "230": "115"}


class Terminal:
    """A run in the foreground of a terminal of its own."""

    def __init__(self, folder, children):
        self._folder, self._children = folder, children
        self.keyboard, self._device = pty.openpty()
        self._tracker, self.now = RunTracker("gpu1", in_jobs=False), time.time()

    async def start(self, code, shell="exec %s", ranks=1):
        (self._folder / "train.py").write_text(f"{PRELUDE}\n{code}\ntime.sleep(600)\n")
        line = shell % f"{sys.executable} train.py"
        # A session's leader takes the first terminal that it opens as its controlling terminal.
        line = f"exec <>{os.ttyname(self._device)} >&0 2>&0; {line}"
        env = {"TERM": "xterm", "IPYTHONDIR": str(self._folder)}
        self._children.start(line, cwd=self._folder, env=env)
        await until(lambda: len(self.pids) == ranks, 60)

    @property
    def pids(self):
        return [int(link.stem) for link in self._folder.glob("*.pid")]

    def waiting_in(self):
        return self.sample().waiting_in

    def sample(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            os.read(self.keyboard, 4096)
        self.now += 10
        gpu = Gpu(index=0, processes=[GpuProcess(pid=pid, mem_mib=9000) for pid in self.pids])
        [activity] = self._tracker.update([gpu], self.now).activity
        return activity

    async def answers_at_rest(self, seconds=0.1):
        stat = Path(f"/proc/{self.pids[0]}/stat")
        await until(lambda: ") S " in stat.read_text())
        answers = set()
        for _ in range(4):
            answers.add(self.waiting_in())
            time.sleep(seconds / 4)
        return answers

    def forget(self):
        self._tracker = RunTracker("gpu1", in_jobs=False)

    def close(self):
        os.close(self.keyboard)
        os.close(self._device)


@pytest.fixture
def terminal(tmp_path, children):
    yield (made := Terminal(tmp_path, children))
    made.close()


@pytest.fixture(params=["native", "denied"])
def syscall(request, monkeypatch):
    """/proc/PID/syscall as it is here, as Yama denies it, or as aarch64 numbers it."""
    real_open = os.open

    def open_proc(path, *arguments, **options):
        if not str(path).endswith("/syscall"):
            return real_open(path, *arguments, **options)
        if request.param == "denied":
            raise PermissionError
        number, _, rest = Path(path).read_text().partition(" ")
        handle = os.memfd_create("syscall")
        os.pwrite(handle, f"{AARCH64.get(number, number)} {rest}".encode(), 0)
        return handle

    if request.param not in ("native", platform.machine()):
        monkeypatch.setattr(os, "open", open_proc)
    if request.param == "aarch64":
        monkeypatch.setattr(platform, "machine", lambda: "aarch64")


@pytest.mark.heavy
@pytest.mark.parametrize("syscall", ["native", "denied", "aarch64"], indirect=True)
@pytest.mark.parametrize(
    ("code", "shell", "name"),
    [
        ("input('Go on? ')", "exec %s", PDB),
        ("breakpoint()", "exec %s", PDB),
        ("breakpoint()", "exec %s > log 2>&1", PDB),
        ("import pdb; pdb.set_trace()", "%s 2>&1 | tee log", PDB),
        ("import getpass; getpass.getpass()", "exec %s", "getpass()"),
        *(
            pytest.param("import ipdb; ipdb.set_trace()", shell, "ipdb", marks=needs_module("ipdb"))
            for shell in ("exec %s", "%s | tee log")
        ),
    ],
)
async def test_a_prompt_is_reported_until_it_is_answered(terminal, syscall, code, shell, name):
    await terminal.start(f"ready()\n{code}\nopen('answered', 'w')", shell)
    assert await until(terminal.waiting_in, 60) == name
    os.write(terminal.keyboard, b"c\n")
    await until(Path(f"/proc/{terminal.pids[0]}/cwd/answered").exists)
    assert await terminal.answers_at_rest() == {None}


async def test_one_rank_of_several_at_a_prompt(terminal, syscall):
    code = """
import multiprocessing
def rank(number):
    ready()
    if number == 2:
        sys.stdin = open(keyboard)
        breakpoint()
    time.sleep(600)
keyboard = os.ttyname(0)
for number in range(3):
    multiprocessing.get_context("fork").Process(target=rank, args=(number,)).start()
"""
    await terminal.start(code, ranks=3)
    assert await until(terminal.waiting_in) == PDB


@pytest.mark.heavy
@pytest.mark.parametrize(
    "code",
    [
        "link = tcp(); ready(); link.recv(1)",
        "link = tcp(); ready(); os.read(link.fileno(), 1)",
        "link = tcp(); ready(); select.select([link], [], [])",
        "ready(); threading.Event().wait()",
        "import multiprocessing; queue = multiprocessing.Queue(); ready(); queue.get()",
        "import multiprocessing; queue = multiprocessing.Queue(); ready(); queue.get(timeout=600)",
        "ready()",
        "ready(); select.select([0], [], [], 600)",
        "os.dup2(os.pipe()[0], 0); ready(); input()",
        "thread(input); ready(); threading.Event().wait()",
        "thread(input); link = tcp(); ready(); link.recv(1)",
        "keys = select.epoll(); keys.register(0, 1); thread(keys.poll); ready()\n"
        "threading.Event().wait()",
    ],
)
async def test_other_waits_are_not_for_a_person(terminal, syscall, code):
    await terminal.start(code)
    assert await terminal.answers_at_rest() == {None}


@pytest.mark.parametrize(
    "code", ["thread(input); ready(); work()", "thread(work); ready(); input()"]
)
async def test_a_busy_run_that_listens_for_keys_is_not_waiting(terminal, code):
    await terminal.start(f"def work():\n    while True: pass\n{code}")
    busy = []

    def seen_at_work():
        if ((activity := terminal.sample()).ranks[0].cpu_cores or 0) > 0.2:
            busy.append(activity.waiting_in)
        return len(busy) == 3

    await until(seen_at_work, 60)
    assert busy == [None] * 3


async def test_a_look_takes_nothing_that_was_typed(terminal, syscall):
    await terminal.start("link = tcp(); ready(); link.recv(1)")
    os.write(terminal.keyboard, b"typed ahead\n")
    await terminal.answers_at_rest()
    with open(f"/proc/{terminal.pids[0]}/fd/0", "rb", 0, opener=_open_quietly) as stdin:
        assert stdin.read(100) == b"typed ahead\n"


def _open_quietly(path, flags):
    return os.open(path, flags | os.O_NOCTTY | os.O_NONBLOCK)


class Editor:
    """The least that an editor says to debugpy."""

    def __init__(self, port):
        self._link = socket.create_connection(("127.0.0.1", port), timeout=60).makefile("rwb")

    def ask(self, command, *, until, **arguments):
        body = json.dumps({"seq": 1, "type": "request", "command": command, "arguments": arguments})
        self._link.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self._link.flush()
        while True:
            length = int(self._link.readline().split()[1])
            message = json.loads(self._link.read(length + 2))
            if until in (message.get("event"), message.get("command")):
                return message.get("body")

    def close(self):
        self._link.close()


@pytest.mark.heavy
@needs_module("debugpy")
async def test_debugpy_counts_only_while_it_holds_the_run(terminal, tmp_path):
    port = int(free_address().partition(":")[2])
    await terminal.start(
        "ready()\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
        f"import debugpy; debugpy.listen(('127.0.0.1', {port}))\n"
        "debugpy.wait_for_client(); debugpy.breakpoint()\nthreading.Event().wait()"
    )
    assert await terminal.answers_at_rest(seconds=0.5) == {None}
    (tmp_path / "go").touch()
    assert await until(terminal.waiting_in, 60) == "debugpy"

    editor = Editor(port)
    editor.ask("initialize", until="initialize", adapterID="test")
    editor.ask("attach", until="initialized", justMyCode=True)
    stopped = editor.ask("configurationDone", until="stopped")
    terminal.forget()
    assert await until(terminal.waiting_in, 60) == "debugpy"

    editor.ask("continue", until="continue", threadId=stopped["threadId"])
    terminal.forget()
    assert await terminal.answers_at_rest(seconds=3) == {None}
    editor.close()
