"""Which scheduler job a process belongs to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from collectors.host.processes import Process, read_link, read_proc

Scheduler = Literal["slurm", "gridengine"]

_STEP_TITLE = re.compile(r"slurmstepd: \[(\d+)\.(\w+)")
_CGROUP = re.compile(r"slurm.*/job_(\d+)/step_(\w+)")
_SHEPHERD_FOLDER = re.compile(r"/active_jobs/(\d+)\.(\d+)")


@dataclass(frozen=True)
class Membership:
    scheduler: Scheduler
    job: str  # as the scheduler's own commands take it: 123, 123_4 or 123.4
    step: str | None = None  # Slurm's: a number under srun, else batch, extern or interactive


def membership(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    """The cgroup and the ancestry come first: variables are inherited, and can be wrong."""
    return _in_slurm(process, ancestors) or _in_grid_engine(process, ancestors)


def _in_slurm(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    variables = process.environ
    titles = (_STEP_TITLE.match(" ".join(each.argv)) for each in ancestors)
    found = next(filter(None, titles), None) or _CGROUP.search(
        read_proc(process.pid, "cgroup") or ""
    )
    job, step = found.groups() if found else (variables.get("SLURM_JOB_ID", ""), None)
    if not job.isdecimal():
        return None
    task = f"{variables.get('SLURM_ARRAY_JOB_ID')}_{variables.get('SLURM_ARRAY_TASK_ID')}"
    if variables.get("SLURM_JOB_ID") == job and re.fullmatch(r"\d+_\d+", task):
        job = task
    return Membership("slurm", job, step)


def _in_grid_engine(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    variables = process.environ
    job, task = variables.get("JOB_ID", ""), variables.get("SGE_TASK_ID")
    shepherd = next((each for each in ancestors if each.comm == "sge_shepherd"), None)
    if shepherd and (found := _SHEPHERD_FOLDER.search(read_link(shepherd.pid, "cwd") or "")):
        # The folder says task 1 for a job that is no array.
        job, task = found[1], found[2] if found[2] != "1" or task == "1" else "undefined"
    if not job.isdecimal() or task is None:
        return None
    return Membership("gridengine", f"{job}.{task}" if task.isdecimal() else job)
