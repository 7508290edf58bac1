"""How real processes end, as the collector reports it."""

import asyncio
import ctypes
import json
import os
import signal
import sys
from contextlib import closing

import psutil
import pytest

from collectors.host import exits, oom_kills
from collectors.host.process_connector import ProcessConnector
from collectors.host.processes import read_stat
from tests.support.processes import NOBODY, needs_root, until
from tests.support.terminals import Collector, Puppet

SEGFAULT = "import ctypes; ctypes.string_at(0)"
SLURM = 'print("slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2026 {}***", flush=True)'
DIE = "os.kill(os.getpid(), 15)"
CATCH = "import signal; signal.signal(15, print)"
BUFFERED = '[print(f"step {n}/300 loss 0.5") for n in range(21, 301)]'


def has_connector():
    try:
        ProcessConnector().close()
    except OSError:
        return False
    return True


def has_pidfd_status():
    pidfd = os.pidfd_open(os.getpid())
    try:
        return exits.pidfd_gives_status(pidfd)
    finally:
        os.close(pidfd)


def refuse(*_):
    raise PermissionError(1, "not here")


@pytest.fixture
def only(monkeypatch):
    """Leave the collector one source of statuses, or none, as an older kernel would."""

    def keep(source):
        if source != "pidfd":
            monkeypatch.setattr(exits, "_pidfd_info", lambda _: None)
        if source != "connector":
            monkeypatch.setattr(exits, "ProcessConnector", refuse)
        if source != "zombie":
            monkeypatch.setattr(exits, "_zombie_status", lambda _: None)

    return keep


@pytest.fixture
async def collector():
    with closing((made := Collector()).runs):
        yield made


class Trial:
    """A run that has taken 20 of its 300 steps under the collector's eyes."""

    def __init__(self, children, folder, collector):
        self.children, self.folder, self.collector = children, folder, collector

    async def start(self, first="pass", *, as_module=False):
        self.run = Puppet(self.folder)
        command = self.run.command.replace("train.py", "-m train" if as_module else "train.py")
        log = self.folder / "train.log"
        self.child = self.children.start(f"ulimit -c 0; exec {command}", log=log, cwd=self.folder)
        await (await self.run.started()).do(first)
        await self.collector.follow(self.run)
        await self.run.do("steps(1, 20)")
        await self.collector.poll()

    async def end(self, order, *, reap=True):
        await self.run.do(order)
        if reap:
            self.child.wait()
        await self.collector.poll()
        (ended,) = self.collector.told(self.run, "run_ended")
        return ended


@pytest.fixture
def trial(children, tmp_path, collector):
    return Trial(children, tmp_path, collector)


def summary(ended):
    status = ended.signal or ended.exit_code
    cause = ended.error.kind if ended.error else ended.stopped_by
    return "requeued" if ended.requeued else ended.outcome, status, cause


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("sys.exit()", ("finished", 0, None)),
        (
            "print('Traceback (most recent call last):\\nKeyError: 1'); exit()",
            ("finished", 0, None),
        ),
        ("sys.exit(3)", ("failed", 3, "exit_status")),
        ("steps(21, 300); raise KeyError(1)", ("failed", 1, "traceback")),
        (f"steps(21, 300); {SEGFAULT}", ("failed", "SIGSEGV", "signal")),
        (
            "print('Epoch 4/4', flush=True); os.kill(os.getpid(), 9)",
            ("failed", "SIGKILL", "signal"),
        ),
        ("raise KeyboardInterrupt", ("cancelled", "SIGINT", "ctrl_c")),
        ("print('Detected KeyboardInterrupt'); sys.exit(1)", ("cancelled", 1, "ctrl_c")),
        ("print('Received SIGTERM'); steps(21, 25); sys.exit()", ("cancelled", 0, "signal")),
        ("print('Received SIGTERM'); sys.exit(143)", ("cancelled", "SIGTERM", "signal")),
        ("print('Received SIGTERM', flush=True); raise KeyError(1)", ("failed", 1, "traceback")),
        (f"{SLURM.format('')}; {DIE}", ("cancelled", "SIGTERM", "job_cancelled")),
        (f"{SLURM.format('DUE TO JOB REQUEUE ')}; {DIE}", ("requeued", "SIGTERM", None)),
        (
            f"{SLURM.format('DUE TO TIME LIMIT ')}; steps(21, 40); exit()",
            ("failed", 0, "time_limit"),
        ),
        (f"{SLURM.format('DUE TO TIME LIMIT ')}; steps(21, 300); exit()", ("finished", 0, None)),
    ],
)
async def test_the_status_decides_and_the_log_gives_the_cause(trial, order, expected):
    await trial.start()
    assert summary(await trial.end(order, reap=False)) == expected


@pytest.mark.parametrize("as_module", [False, True])
async def test_the_text_given_to_sys_exit_is_the_cause(trial, as_module):
    await trial.start(as_module=as_module)
    ended = await trial.end(f"{BUFFERED}; sys.exit('no data')", reap=False)
    assert ended.error.text == "It exited with status 1. Its last message: no data"


async def test_an_old_complaint_is_not_the_cause(trial):
    await trial.start()
    await trial.run.do("print('no cache was found')")
    for step in (21, 31, 41):
        await trial.run.do(f"steps({step}, {step + 9})")
        await trial.collector.poll()
    assert (await trial.end("sys.exit(1)", reap=False)).error.text == "It exited with status 1."


@pytest.mark.parametrize("source", ["zombie", None])
async def test_a_crash_in_the_final_save_under_python_m(trial, only, source):
    only(source)
    await trial.start(as_module=True)
    ended = await trial.end(f"{BUFFERED}; raise OSError('cannot save')", reap=not source)
    assert (ended.outcome, ended.error.text) == ("failed", "OSError: cannot save")


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("sys.exit()", ("unknown", None, None)),
        ("steps(21, 300); sys.exit()", ("finished", None, None)),
        ("raise KeyboardInterrupt", ("cancelled", None, "ctrl_c")),
        (
            f"{SLURM.format('DUE TO TIME LIMIT ')}; steps(21, 40); {DIE}",
            ("failed", None, "time_limit"),
        ),
    ],
)
async def test_without_a_status_the_log_decides(trial, only, order, expected):
    only(None)
    await trial.start()
    assert summary(await trial.end(order)) == expected


async def test_a_silent_exit_from_a_sigterm_handler_is_not_finished(trial):
    await trial.start(CATCH)
    assert summary(await trial.end("sys.exit()", reap=False)) == ("unknown", 0, None)


@pytest.mark.parametrize(("order", "status"), [("sys.exit()", 0), (SEGFAULT, "SIGSEGV")])
@pytest.mark.parametrize("source", ["pidfd", "connector", "zombie"])
async def test_each_source_gives_the_status_and_leaks_nothing(trial, only, source, order, status):
    # Which sources exist depends on the kernel. One that does not must give no status at all.
    exists = {"pidfd": has_pidfd_status(), "connector": has_connector(), "zombie": True}[source]
    only(source)
    before = psutil.Process().num_fds()
    await trial.start("import threading; threading.Thread(target=print).start()")
    ended = await trial.end(order, reap=source != "zombie")
    assert (ended.signal or ended.exit_code) == (status if exists else None)
    trial.collector.runs.close()
    assert psutil.Process().num_fds() == before


async def test_a_parent_that_reaps_late_is_waited_for(trial, only):
    exists = has_pidfd_status()
    only("pidfd")
    await trial.start()
    await trial.run.do("sys.exit(3)")
    asyncio.get_running_loop().call_later(0.3, trial.child.wait)
    await trial.collector.poll()
    assert trial.collector.told(trial.run, "run_ended")[0].exit_code == (3 if exists else None)


async def test_a_run_that_has_left_its_gpu_ends_only_when_it_exits(trial):
    await trial.start()
    trial.collector.pids.clear()
    await trial.collector.poll()
    assert trial.collector.told(trial.run, "run_ended") == []
    assert (await trial.end("sys.exit(3)", reap=False)).exit_code == 3


@needs_root
async def test_another_users_zombie_never_reads_as_a_success(children):
    child = children.start("exit 3")
    await until(lambda: not read_stat(child.pid).alive)
    process = read_stat(child.pid).id

    def as_nobody():
        libc = ctypes.CDLL(None)
        # The raw call changes this thread alone, and also takes its capabilities away.
        assert (
            libc.syscall({"x86_64": 117, "aarch64": 147}[os.uname().machine], -1, NOBODY, -1) == 0
        )
        try:
            return exits._zombie_status(process)
        finally:
            libc.syscall({"x86_64": 117, "aarch64": 147}[os.uname().machine], -1, 0, -1)

    assert exits._zombie_status(process) == 3 << 8
    assert await asyncio.to_thread(as_nobody) is None


LAUNCHER = """
import subprocess, sys, os, time
ranks = [subprocess.Popen([sys.executable, "train.py", name], env=os.environ | {"RANK": str(rank)})
         for rank, name in enumerate("ab")]
while not any(rank.poll() for rank in ranks):
    time.sleep(0.01)
time.sleep(0.1)
for rank in ranks:
    rank.terminate()
    rank.wait()
sys.exit(1)
"""


@pytest.mark.parametrize(
    ("order", "status"),
    [(SEGFAULT, "SIGSEGV"), ("os.kill(os.getpid(), 9)", "SIGKILL"), ("exit(7)", 7)],
)
async def test_the_rank_that_died_first_is_the_cause(children, tmp_path, collector, order, status):
    if not (has_pidfd_status() or has_connector()):
        pytest.skip("this kernel gives no status of a process that is reaped at once")
    ranks = [Puppet(tmp_path, name) for name in "ab"]
    (tmp_path / "torchrun").write_text(LAUNCHER)
    command = f"ulimit -c 0; exec {sys.executable} torchrun"
    launcher = children.start(command, log=tmp_path / "train.log", cwd=tmp_path)
    await collector.follow(*[await rank.started() for rank in ranks])
    await ranks[1].do(order)
    await until(lambda: launcher.poll() is not None)
    await collector.poll()
    (ended,) = (event for event in collector.events if event.type == "run_ended")
    assert (ended.outcome, ended.signal or ended.exit_code) == ("failed", status)


@pytest.mark.parametrize(
    ("counted", "signal_number", "kind"),
    [
        ("here", signal.SIGKILL, "host_oom"),
        ("above, and its cgroup is gone", signal.SIGKILL, "host_oom"),
        ("above", signal.SIGKILL, "signal"),
        ("long ago", signal.SIGKILL, "signal"),
        ("here", signal.SIGTERM, "signal"),
    ],
)
async def test_an_oom_kill_is_told_from_another_sigkill(
    trial, tmp_path, monkeypatch, counted, signal_number, kind
):
    job = tmp_path / "cgroups/slurm/job_7"
    job.mkdir(parents=True)
    own, parent = job / "memory.events", job.parent / "memory.events"
    for file in (own, parent):
        file.write_text("oom 4\noom_kill 2\n")
    monkeypatch.setattr(oom_kills, "CGROUPS", tmp_path / "cgroups")
    monkeypatch.setattr(oom_kills, "read_proc", lambda *_: "0::/slurm/job_7/step_0\n")
    await trial.start()
    for file in (parent,) if counted.startswith("above") else (own, parent):
        file.write_text("oom 5\noom_kill 3\n")
    if "gone" in counted:
        own.unlink()
    if counted == "long ago":
        monkeypatch.setattr(exits, "_OOM_SAMPLE_INTERVAL_S", 0)
        for _ in range(2):
            await trial.collector.poll()
    ended = await trial.end(f"os.kill(os.getpid(), {int(signal_number)})", reap=False)
    assert (ended.signal, ended.error.kind) == (signal_number.name, kind)


@pytest.mark.parametrize("source", ["zombie", None])
@pytest.mark.parametrize(("waited", "outcome"), [(3, "finished"), (2, "cancelled")])
async def test_early_stopping_is_told_from_a_save_on_a_signal(
    trial, tmp_path, monkeypatch, only, source, waited, outcome
):
    only(source)
    monkeypatch.setenv("GPUWARD_OUTPUT_DIR", str(tmp_path / "out"))
    await trial.start(CATCH)
    callbacks = {
        "TrainerControl": {"args": {"should_training_stop": True}},
        "EarlyStoppingCallback": {
            "args": {"early_stopping_patience": 3},
            "attributes": {"early_stopping_patience_counter": waited},
        },
    }
    state = {"global_step": 20, "max_steps": 300, "stateful_callbacks": callbacks}
    (folder := tmp_path / "out/checkpoint-20").mkdir(parents=True)
    (folder / "pytorch_model.bin").write_bytes(b"weights")
    (folder / "trainer_state.json").write_text(json.dumps(state))
    assert (await trial.end("sys.exit()", reap=not source)).outcome == outcome
