"""Finds the scheduler job of a process on another host, using no privileged information."""

import re
from collections.abc import Sequence
from itertools import pairwise

from collectors.host.processes import Process
from collectors.runs import commands
from collectors.schedulers.membership import Membership, job_in_cgroup, job_in_title
from collectors.ssh.snapshot import Snapshot

# A shepherd is the Grid Engine process that starts and supervises one job on a node.
_SHEPHERD_FOLDER = re.compile(r"/active_jobs/([0-9]{1,12})\.([0-9]{1,12})$")
_SHEPHERD_TITLE = re.compile(r"sge_shepherd-([0-9]{1,12})")
_JOB_SCRIPT = re.compile(r"/job_scripts/([0-9]{1,12})$")
_STEP = re.compile(r"\.(\w+)")
_NUMBER = re.compile(r"[0-9]{1,12}")


def job_of(lineage: Sequence[Process], table: Snapshot) -> Membership | None:
    """Return the job of `lineage[0]`, or None. The rest of `lineage` is its ancestors.

    Environment variables are inherited and can be wrong, so they are the last resort.
    """
    return _in_slurm(lineage, table) or _in_grid_engine(lineage, table)


def step_group(root: Process, job: Membership | None, table: Snapshot) -> str | None:
    """Return a key that groups the tasks of one `srun` step into one run, or None.

    This is the fallback for processes whose environment is unreadable.
    """
    if root.environ or not (job and job.step and job.step.isdecimal()):
        return None
    parent = next(
        (ancestor for ancestor in table.ancestors(root) if not _runs_a_script(ancestor)), None
    )
    return f"job {job.job} step {job.step}" if parent and _is_slurmstepd(parent) else None


def _runs_a_script(process: Process) -> bool:
    """Return whether the process is a wrapper that was given something to run.

    The shell of `srun --pty bash` was not. Each command typed there is a separate run.
    """
    arguments = commands.own_arguments(process.argv)
    return commands.is_wrapper(process) and any(
        not argument.startswith("-") for argument in arguments
    )


def _in_slurm(lineage: Sequence[Process], table: Snapshot) -> Membership | None:
    variables = lineage[0].environ
    titles = (" ".join(ancestor.argv) for ancestor in lineage[1:] if _is_slurmstepd(ancestor))
    title = next(titles, "")
    job_from_env = variables.get("SLURM_JOB_ID", "")
    job = job_in_title(title) or job_in_cgroup(table.cgroup(lineage[0].pid)) or job_from_env
    if not _NUMBER.fullmatch(job):
        return None
    array, task = variables.get("SLURM_ARRAY_JOB_ID", ""), variables.get("SLURM_ARRAY_TASK_ID", "")
    if job == job_from_env and _NUMBER.fullmatch(array) and _NUMBER.fullmatch(task):
        job = f"{array}_{task}"
    step = _STEP.search(title)
    return Membership("slurm", job, step[1] if step else None)


def _is_slurmstepd(process: Process) -> bool:
    """Check the title and the user: anyone can copy the title, but Slurm's runs as root."""
    return process.uid == 0 and job_in_title(" ".join(process.argv)) is not None


def _in_grid_engine(lineage: Sequence[Process], table: Snapshot) -> Membership | None:
    variables = lineage[0].environ
    job = variables.get("JOB_ID", "") if "SGE_TASK_ID" in variables else ""
    task = variables.get("SGE_TASK_ID", "")
    for child, parent in pairwise(lineage):
        if not parent.comm.startswith("sge_shepherd"):
            continue
        if folder := _SHEPHERD_FOLDER.search(table.read_link(parent.pid, "cwd") or ""):
            # A job that is not an array has SGE_TASK_ID=undefined, but its folder is JOB.1.
            # If the variable is unreadable, JOB.1 still works as an alias of the job.
            job = folder[1]
            if task != "undefined":
                task = folder[2]
        else:
            matches = [_SHEPHERD_TITLE.match(parent.argv[0]), *map(_JOB_SCRIPT.search, child.argv)]
            job = next((found[1] for found in matches if found), job)
    if not _NUMBER.fullmatch(job):
        return None
    return Membership("gridengine", f"{job}.{task}" if _NUMBER.fullmatch(task) else job)
