"""Which scheduler job a process belongs to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from collectors.host.processes import Process, read_link, read_proc

Scheduler = Literal["slurm", "gridengine"]

_NUMBER = "[0-9]{1,10}"
_STEP_TITLE = re.compile(r"slurmstepd: \[([0-9]+)\.(\w+)")
# From 26.05 the folder may be named for a SLUID instead, and only the title has the number.
_CGROUP = re.compile(r"/[^/\n]*slurm[^/\n]*(?:/uid_[0-9]+)?/job_([0-9]+)(?:/step_(\w+))?(?![^/\n])")
_SHEPHERD_FOLDER = re.compile(r"/active_jobs/([0-9]+)\.([0-9]+)")


@dataclass(frozen=True)
class Membership:
    scheduler: Scheduler
    job: str  # a job's id, such as 123, 123_4 or 123.4, or else one of its aliases
    step: str | None = None  # Slurm's: a number under srun, else batch, extern or interactive


def membership(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    """The cgroup and the ancestry come first: variables are inherited, and can be wrong."""
    return _in_slurm(process, ancestors) or _in_grid_engine(process, ancestors)


def job_in_cgroup(text: str) -> str | None:
    """The number of the Slurm job that the text of /proc/PID/cgroup names."""
    found = _cgroup(text)
    return found[1] if found else None


def job_in_title(title: str) -> str | None:
    """The number of the Slurm job, if this is the command line of its slurmstepd."""
    found = _STEP_TITLE.match(title.strip())
    return found[1] if found else None


def _cgroup(text: str) -> re.Match[str] | None:
    # Under cgroup v1, only some of the controllers go down as far as the step.
    return max(_CGROUP.finditer(text), key=lambda found: bool(found[2]), default=None)


def _in_slurm(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    # Anyone can give a process that title, but only Slurm's runs as root.
    titles = (_STEP_TITLE.match(" ".join(each.argv)) for each in ancestors if each.uid == 0)
    found = next(filter(None, titles), None) or _cgroup(read_proc(process.pid, "cgroup") or "")
    job, step = found.groups() if found else (process.environ.get("SLURM_JOB_ID", ""), None)
    if not re.fullmatch(_NUMBER, job):
        return None
    for variables in (each.environ for each in (process, *ancestors)):
        task = f"{variables.get('SLURM_ARRAY_JOB_ID')}_{variables.get('SLURM_ARRAY_TASK_ID')}"
        if variables.get("SLURM_JOB_ID") == job and re.fullmatch(f"{_NUMBER}_{_NUMBER}", task):
            return Membership("slurm", task, step)
    return Membership("slurm", job, step)


def _in_grid_engine(process: Process, ancestors: Sequence[Process]) -> Membership | None:
    inside = [process, *takewhile(lambda each: each.comm != "sge_shepherd", ancestors)]
    variables = process.environ
    if len(inside) <= len(ancestors):
        # The shepherd's child has the job's variables, whatever the script did with them later.
        variables = next((x.environ for x in reversed(inside) if "SGE_TASK_ID" in x.environ), {})
        shepherd = ancestors[len(inside) - 1]
        if found := _SHEPHERD_FOLDER.search(read_link(shepherd.pid, "cwd") or ""):
            # The folder says task 1 for a job that is no array, which has that as an alias.
            plain = found[2] == "1" and variables.get("SGE_TASK_ID") == "undefined"
            return Membership("gridengine", found[1] if plain else f"{found[1]}.{found[2]}")
    job, task = variables.get("JOB_ID", ""), variables.get("SGE_TASK_ID")
    if not re.fullmatch(_NUMBER, job) or task is None:
        return None
    return Membership("gridengine", f"{job}.{task}" if re.fullmatch(_NUMBER, task) else job)
