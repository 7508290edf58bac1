"""Finds the batch jobs whose scripts run on this node, without asking the scheduler."""

import math
import re
from dataclasses import dataclass

from collectors.host.processes import (
    Process,
    ProcessId,
    children,
    list_folder,
    live_stat,
    read_link,
    read_process,
    read_short_proc,
)
from collectors.schedulers.membership import membership

# Each job's script is the child of one of these. The second pair runs on every scheduled node.
_JOB_DAEMONS = ("slurmstepd", "sge_shepherd")
_NODE_DAEMONS = ("slurmd", "sge_execd")
# On a node without any of those daemons, the process table is listed only this often.
_UNSCHEDULED_SCAN_INTERVAL_S = 60.0
# Elsewhere the time between listings grows with their cost. Its limit is just under the default
# `collector.interval`, at which every poll lists the processes.
_PROCESSES_LISTED_PER_S = 250
_MAX_SCHEDULED_SCAN_INTERVAL_S = 9.0
_OTHER_SLURM_STEP = re.compile(r"slurmstepd: \[[0-9]+\.(?!batch)")
# The folder of a shepherd that runs one task of a parallel job, and not the job's script.
_PARALLEL_TASK_FOLDER = re.compile(r"/active_jobs/[0-9.]+/[^/]+$")
# Slurm gives the script at least one of these if the job has GPUs on this node.
_GPU_VARIABLES = (
    "SLURM_JOB_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_SHARDS_ON_NODE",
    "CUDA_VISIBLE_DEVICES",
)


@dataclass(frozen=True)
class BatchJob:
    """One execution of a job on this node, which may hold GPUs."""

    id: str  # the job's id, or one of its aliases
    daemon: ProcessId  # the process that supervises the job, and ends with it
    script: Process  # the daemon's child. Under Grid Engine it may at first be the site's prolog


class BatchJobFinder:
    """Keeps the list of this node's batch jobs. A scan reads only the processes that are new."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # each process's name, by pid
        self._new: set[str] = set()  # the pids that the last scan saw for the first time
        # By the pid of a job's daemon. None stands for a daemon that is of no interest.
        self._jobs: dict[int, BatchJob | None] = {}
        self._daemons: list[int] = []
        self._scan_at = -math.inf

    def scan(self, now: float) -> list[BatchJob]:
        """Return the jobs that are running now. This reads /proc, which can block."""
        if not now < self._scan_at <= now + _UNSCHEDULED_SCAN_INTERVAL_S:
            self._find_daemons(now)
        self._jobs = {pid: self._jobs[pid] for pid in self._daemons if pid in self._jobs}
        for pid in self._daemons:
            known = self._jobs.get(pid)
            if pid not in self._jobs or (known and not live_stat(known.script.id)):
                self._examine(pid)
        return [job for job in self._jobs.values() if job]

    def _find_daemons(self, now: float) -> None:
        self._update_names()
        self._daemons = [int(pid) for pid, name in self._names.items() if name in _JOB_DAEMONS]
        if self._daemons or any(name in _NODE_DAEMONS for name in self._names.values()):
            gap_s = len(self._names) / _PROCESSES_LISTED_PER_S
            self._scan_at = now + min(gap_s, _MAX_SCHEDULED_SCAN_INTERVAL_S)
        else:
            self._scan_at = now + _UNSCHEDULED_SCAN_INTERVAL_S

    def _update_names(self) -> None:
        pids = {name for name in list_folder("/proc") if name.isdecimal()}
        for pid in self._names.keys() - pids:
            del self._names[pid]
        # A name is read twice, because a process has its parent's name between fork and exec.
        new = pids - self._names.keys()
        for pid in new | (self._new & pids):
            comm = read_short_proc(int(pid), "comm") or b""
            self._names[pid] = comm.decode(errors="replace").strip()
        self._new = new

    def _examine(self, pid: int) -> None:
        """Record the job of a daemon. One without a script yet is left for the next scan."""
        if (daemon := read_process(pid)) is None or daemon.comm not in _JOB_DAEMONS:
            self._jobs.pop(pid, None)
            return
        if _runs_a_step(daemon):
            self._jobs[pid] = None
            return
        started = filter(None, map(read_process, children(pid)))
        script = next((each for each in started if each.comm not in _JOB_DAEMONS), None)
        if script and (job := membership(script, [daemon])):
            variables = script.environ
            lacks_gpus = "SLURM_JOB_ID" in variables and variables.keys().isdisjoint(_GPU_VARIABLES)
            is_cpu_only = job.scheduler == "slurm" and lacks_gpus
            self._jobs[pid] = None if is_cpu_only else BatchJob(job.job, daemon.id, script)


def _runs_a_step(daemon: Process) -> bool:
    """Whether the daemon supervises something other than a job's script, as for an `srun`."""
    if daemon.comm == "slurmstepd":
        return bool(_OTHER_SLURM_STEP.match(" ".join(daemon.argv)))
    return bool(_PARALLEL_TASK_FOLDER.search(read_link(daemon.pid, "cwd") or ""))
