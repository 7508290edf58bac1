"""Finds the scheduler job that a local process belongs to."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from collectors.host import processes
from collectors.host.processes import Process, read_link, read_proc

SchedulerName = Literal["slurm", "gridengine", "kubernetes"]

_NUMBER = "[0-9]{1,10}"
_STEP_TITLE = re.compile(r"slurmstepd: \[([0-9]+)\.(\w+)")
# From Slurm 26.05 the cgroup may be named after a SLUID instead of the job number. Only
# slurmstepd's title has the number then.
_CGROUP = re.compile(r"/[^/\n]*slurm[^/\n]*(?:/uid_[0-9]+)?/job_([0-9]+)(?:/step_(\w+))?(?![^/\n])")
# A shepherd is the Grid Engine process that starts and supervises one job on a node.
_SHEPHERD_FOLDER = re.compile(r"/active_jobs/([0-9]+)\.([0-9]+)")


@dataclass(frozen=True)
class Membership:
    """The scheduler job, and the Slurm step, that a process runs in."""

    scheduler: SchedulerName
    job: str  # a job's id, such as 123, 123_4 or 123.4, or else one of its aliases
    step: str | None = None  # Slurm only: a number under srun, or batch, extern or interactive


def membership(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    """Return the job that the process runs in, or None.

    Its ancestors and its cgroup are checked first. Environment variables are inherited and can be
    wrong, so they are the last resort.
    """
    return _in_slurm(process, ancestors) or _in_grid_engine(process, ancestors)


def own_job() -> str | None:
    """Return the job that this process runs in, with its step, since steps may get other GPUs."""
    process = processes.read_process(os.getpid())
    found = membership(process, list(processes.ancestors(process))) if process else None
    if found is None:
        return None
    return f"{found.job} step {found.step}" if found.step else found.job


def job_in_cgroup(text: str) -> str | None:
    """Return the number of the Slurm job named in the text of /proc/PID/cgroup, or None."""
    found = _cgroup(text)
    return found[1] if found else None


def job_in_title(title: str) -> str | None:
    """Return the Slurm job number in a slurmstepd's command line, or None for any other."""
    found = _STEP_TITLE.match(title.strip())
    return found[1] if found else None


def _cgroup(text: str) -> re.Match[str] | None:
    # Under cgroup v1 only some controllers' paths name the step, so prefer a path that does.
    return max(_CGROUP.finditer(text), key=lambda found: bool(found[2]), default=None)


def _in_slurm(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    # Anyone can give a process slurmstepd's title, but only the real slurmstepd runs as root.
    titles = (_STEP_TITLE.match(" ".join(parent.argv)) for parent in ancestors if parent.uid == 0)
    found = next(filter(None, titles), None) or _cgroup(read_proc(process.pid, "cgroup") or "")
    job, step = found.groups() if found else (process.environ.get("SLURM_JOB_ID", ""), None)
    if not re.fullmatch(_NUMBER, job):
        return None
    for candidate in (process, *ancestors):
        variables = candidate.environ
        task = f"{variables.get('SLURM_ARRAY_JOB_ID')}_{variables.get('SLURM_ARRAY_TASK_ID')}"
        if variables.get("SLURM_JOB_ID") == job and re.fullmatch(f"{_NUMBER}_{_NUMBER}", task):
            return Membership("slurm", task, step)
    return Membership("slurm", job, step)


def _in_grid_engine(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    below_shepherd = [process, *takewhile(lambda parent: parent.comm != "sge_shepherd", ancestors)]
    variables = process.environ
    if len(below_shepherd) <= len(ancestors):  # one of the ancestors is a shepherd
        # The process nearest the shepherd has the job's variables as Grid Engine set them,
        # whatever the job script changed later.
        environs = (member.environ for member in reversed(below_shepherd))
        variables = next((environ for environ in environs if "SGE_TASK_ID" in environ), {})
        shepherd = ancestors[len(below_shepherd) - 1]
        if found := _SHEPHERD_FOLDER.search(read_link(shepherd.pid, "cwd") or ""):
            # A job that is not an array has SGE_TASK_ID=undefined, but its folder is JOB.1.
            # If the variable is unreadable, JOB.1 still works as an alias of the job.
            not_an_array = found[2] == "1" and variables.get("SGE_TASK_ID") == "undefined"
            return Membership("gridengine", found[1] if not_an_array else f"{found[1]}.{found[2]}")
    job, task = variables.get("JOB_ID", ""), variables.get("SGE_TASK_ID")
    if not re.fullmatch(_NUMBER, job) or task is None:
        return None
    return Membership("gridengine", f"{job}.{task}" if re.fullmatch(_NUMBER, task) else job)
