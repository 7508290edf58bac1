"""Which job a process on another host is in, by what a user without privilege can see."""

import re
from collections.abc import Sequence
from itertools import pairwise

from collectors.host.processes import Process
from collectors.runs import commands
from collectors.schedulers.membership import Membership, job_in_cgroup, job_in_title
from collectors.ssh.snapshot import Snapshot

_SHEPHERD_FOLDER = re.compile(r"/active_jobs/([0-9]{1,12})\.([0-9]{1,12})$")
_SHEPHERD_TITLE = re.compile(r"sge_shepherd-([0-9]{1,12})")
_JOB_SCRIPT = re.compile(r"/job_scripts/([0-9]{1,12})$")
_STEP = re.compile(r"\.(\w+)")
_NUMBER = re.compile(r"[0-9]{1,12}")


def job_of(lineage: Sequence[Process], table: Snapshot) -> Membership | None:
    """`lineage` is a process and then its ancestors. Variables, which can be wrong, come last."""
    return _in_slurm(lineage, table) or _in_grid_engine(lineage, table)


def step_group(root: Process, job: Membership | None, table: Snapshot) -> str | None:
    """Where variables are unreadable, the tasks of one `srun` are taken for one run's ranks."""
    if root.environ or not (job and job.step and job.step.isdecimal()):
        return None
    above = next((each for each in table.ancestors(root) if not _runs_a_script(each)), None)
    return f"job {job.job} step {job.step}" if above and _is_slurmstepd(above) else None


def _runs_a_script(process: Process) -> bool:
    """The shell of `srun --pty bash` has nothing to run, and what is typed there are many runs."""
    arguments = commands.own_arguments(process.argv)
    return commands.is_wrapper(process) and any(not each.startswith("-") for each in arguments)


def _in_slurm(lineage: Sequence[Process], table: Snapshot) -> Membership | None:
    variables = lineage[0].environ
    titles = (" ".join(each.argv) for each in lineage[1:] if _is_slurmstepd(each))
    title, own = next(titles, ""), variables.get("SLURM_JOB_ID", "")
    job = job_in_title(title) or job_in_cgroup(table.cgroup(lineage[0].pid)) or own
    if not _NUMBER.fullmatch(job):
        return None
    array, task = variables.get("SLURM_ARRAY_JOB_ID", ""), variables.get("SLURM_ARRAY_TASK_ID", "")
    if job == own and _NUMBER.fullmatch(array) and _NUMBER.fullmatch(task):
        job = f"{array}_{task}"
    step = _STEP.search(title)
    return Membership("slurm", job, step[1] if step else None)


def _is_slurmstepd(process: Process) -> bool:
    """Anyone can give a process that title, but only Slurm's runs as root."""
    return process.uid == 0 and job_in_title(" ".join(process.argv)) is not None


def _in_grid_engine(lineage: Sequence[Process], table: Snapshot) -> Membership | None:
    variables = lineage[0].environ
    job = variables.get("JOB_ID", "") if "SGE_TASK_ID" in variables else ""
    task = variables.get("SGE_TASK_ID", "")
    for child, parent in pairwise(lineage):
        if not parent.comm.startswith("sge_shepherd"):
            continue
        if folder := _SHEPHERD_FOLDER.search(table.read_link(parent.pid, "cwd") or ""):
            # The folder says task 1 for a job that is no array, which has that as an alias.
            job, task = folder[1], task if task == "undefined" else folder[2]
        else:
            named = [_SHEPHERD_TITLE.match(parent.argv[0]), *map(_JOB_SCRIPT.search, child.argv)]
            job = next((found[1] for found in named if found), job)
    if not _NUMBER.fullmatch(job):
        return None
    return Membership("gridengine", f"{job}.{task}" if _NUMBER.fullmatch(task) else job)
