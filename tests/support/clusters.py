"""Real Slurm and Grid Engine clusters, one per test, each with its own folder and loopback ports.

tests/conftest.py loads this module as a plugin, so any test can use the fixtures `slurm` and
`grid_engine`. To add to slurm.conf:
`@pytest.mark.parametrize("slurm", ["PrivateData=jobs"], indirect=True)`.
"""

import os
import pwd
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from collectors.schedulers.commands import local_command

_STAND_INS = Path(__file__).parents[1] / "standins"
_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


class _Cluster:
    """The base of both clusters: a throwaway scheduler run by a script in tests/standins."""

    users = ("nobody", "daemon")  # accounts that every Debian has

    def __init__(self, root, port, settings):
        self.folder = root / "jobs"  # where jobs start; anyone may write there
        self.folder.mkdir()
        self.folder.chmod(0o1777)
        self.env = {}  # what a process needs to reach this cluster
        self._root = root
        self._home = root / "cluster"
        self._settings = {"PATH": _PATH, "CLUSTER_PORT": str(port)} | settings
        self._frozen = None

    def command(self, *argv, user="root", env=None, check=True):
        """Runs a command, such as one of the scheduler's, in `folder`, and returns its output."""
        account = pwd.getpwnam(user)
        done = subprocess.run(
            list(map(str, argv)),
            env={"PATH": _PATH, "HOME": account.pw_dir} | self.env | (env or {}),
            cwd=self.folder,
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=[],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert not (check and done.returncode), f"{argv}: {done.stdout}{done.stderr}"
        return done.stdout

    def commands_as(self, user):
        """A `RunCommand` that reaches this cluster with one account's rights."""
        account = pwd.getpwnam(user)
        switch = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]

        async def run(argv, env, timeout):
            return await local_command(["setpriv", *switch, *argv], self.env | env, timeout)

        return run

    def stop_controller(self):
        controller = self._controller()
        controller.send_signal(self._stop_signal)
        self._thaw()
        deadline = time.monotonic() + 30
        with suppress(psutil.NoSuchProcess):
            # The first thread is a zombie while the others still hold the port.
            while controller.status() != psutil.STATUS_ZOMBIE or controller.num_threads() > 1:
                assert time.monotonic() < deadline, "the controller did not stop"
                time.sleep(0.05)

    def freeze_controller(self):
        self._frozen = self._controller()
        self._frozen.suspend()

    def restart_controller(self):
        """Brings a stopped or frozen controller back, with its jobs."""
        self._thaw()
        self._script("up")

    def _script(self, action):
        done = subprocess.run(
            [_STAND_INS / self._stand_in, action, self._home],
            env=self._settings,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        self.env |= dict(re.findall(r"^export (\w+)=(.*)", done.stdout, re.MULTILINE))

    def _controller(self):
        return psutil.Process(int((self._home / self._pid_file).read_text()))

    def _thaw(self):
        if self._frozen:
            with suppress(psutil.NoSuchProcess):
                self._frozen.resume()
        self._frozen = None

    def _write(self, script):
        path = self.folder / f"job-{uuid.uuid4().hex[:8]}.sh"
        path.write_text(script if script.startswith("#!") else f"#!/bin/bash\n{script}\n")
        path.chmod(0o755)
        return path

    def _close(self):
        """Kills what works in this cluster's own folder. An orderly end waits for every job."""
        doomed = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self._root) and process.pid != os.getpid():
                    doomed += [process, *process.children(recursive=True)]
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        self._script("down")


class SlurmCluster(_Cluster):
    """A Slurm cluster of two nodes with 16 CPUs and 4 GPUs each, in the partition `gpu`."""

    nodes = ("gpu1", "gpu2")
    _stand_in = "slurm-cluster"
    _pid_file = "run/slurmctld.pid"
    _stop_signal = signal.SIGTERM  # so that it saves its state

    def submit(self, script, *options, user="nobody", env=None):
        """`script` is the text of a bash script. The job inherits `env`."""
        argv = ["sbatch", "--parsable", *options, self._write(script)]
        return self.command(*argv, user=user, env=env).strip()

    def state(self, job_id):
        """Slurm's own word, such as RUNNING or CANCELLED; None for an unknown job."""
        listing = self.command("squeue", "--all", "-hr", "-t", "all", "-o", "%i %T")
        return dict(line.split() for line in listing.splitlines()).get(job_id)


class GridEngineCluster(_Cluster):
    """A Grid Engine host with 16 slots, `-pe smp`, and 4 each of `gpu` (per slot) and `gpu_job`."""

    nodes = ("localhost",)
    _stand_in = "gridengine-cluster"
    _pid_file = "qmaster/qmaster.pid"
    _stop_signal = signal.SIGKILL  # it spools every change at once

    def submit(self, script, *options, user="nobody", env=None):
        """`script` is the text of a bash script. The job inherits `env`."""
        passed = [word for name in env or {} for word in ("-v", name)]
        argv = ["qsub", "-terse", "-cwd", *passed, *options, self._write(script)]
        return self.command(*argv, user=user, env=env).strip().partition(".")[0]

    def state(self, job_id):
        """Grid Engine's own letters, such as r or qw; None once the job has left the queue."""
        for line in self.command("qstat", "-u", "*", "-g", "d").splitlines()[2:]:
            words = [word for word in line.split() if "@" not in word]
            if ".".join([words[0], *words[8:]]) == job_id:
                return words[4]
        return None


@contextmanager
def _three_ports():
    """The first of three free ports. A fourth is held meanwhile, as a lock on the block."""
    while True:
        first = random.SystemRandom().randrange(20000, 30000, 4)  # below the ephemeral range
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.socket()) for _ in range(4)]
            try:
                for offset in (3, 2, 1, 0):
                    sockets[offset].bind(("127.0.0.1", first + offset))
            except OSError:
                continue
            for probe in sockets[:3]:
                probe.close()
            yield first
            return


def _running(kind, programs, settings):
    if os.geteuid() != 0:
        pytest.skip("a real scheduler needs root")
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")
    # Not under pytest's own folder, which other users cannot enter.
    with (
        tempfile.TemporaryDirectory(
            prefix="gpuward-", dir="/tmp", ignore_cleanup_errors=True
        ) as root,
        _three_ports() as port,
    ):
        Path(root).chmod(0o755)
        cluster = kind(Path(root), port, settings)
        try:
            cluster._script("up")
            yield cluster
        finally:
            cluster._close()


@contextmanager
def running_slurm(extra_conf=""):
    settings = {"CLUSTER_PROCTRACK": "pgid", "CLUSTER_EXTRA_CONF": extra_conf}
    yield from _running(SlurmCluster, ["slurmctld", "slurmd", "sbatch", "munged"], settings)


@pytest.fixture
def slurm(request):
    with running_slurm(getattr(request, "param", "")) as cluster:
        yield cluster


@pytest.fixture
def grid_engine():
    yield from _running(GridEngineCluster, ["sge_qmaster", "sge_execd", "qsub", "cc"], {})
