"""Reads what a requeue must know about one Slurm job, and changes that job."""

import re
from dataclasses import dataclass, replace

from collectors.events import Job
from collectors.schedulers.base import SchedulerError
from collectors.schedulers.commands import parsing
from collectors.schedulers.slurm_commands import UNKNOWN_JOB, SlurmCommands
from collectors.schedulers.slurm_output import JOB_COLUMNS, Row, read_details, read_row

_ID = re.compile(r"([0-9]{1,10})(_[0-9]{1,10})?(\+[0-9]{1,3})?")
_MORE_COLUMNS = (
    "Reason",
    "PriorityLong",
    "EligibleTime",
    "BatchFlag",
    "Requeue",
    "Comment",
    "Partition",
    "ReqNodes",
    "Feature",
    "Reservation",
)
_COLUMNS = (*JOB_COLUMNS, *_MORE_COLUMNS)


@dataclass(frozen=True)
class SlurmJob:
    """One job or array task, with the fields that a poll of the queue does not need."""

    row: Row
    completing: bool  # its processes are being ended, and its next state does not show yet
    reason: str  # why it is pending, in Slurm's words
    held: bool  # a job that is held while it runs goes on, and would wait after a requeue
    eligible_at: float  # the earliest time at which it may start; 0 if Slurm gives none
    is_batch: bool
    may_requeue: bool
    comment: str
    partitions: list[str]
    nodes: str  # this and the next are in Slurm's notation, such as gpu[1-2]
    required_nodes: str
    has_constraint: bool  # it asks for nodes with certain features
    in_reservation: bool

    @property
    def job(self) -> Job:
        return self.row.job


async def find_job(slurm: SlurmCommands, job_id: str) -> SlurmJob | None:
    """Return exactly that job or array task, or None if Slurm does not list it."""
    found = _ID.fullmatch(job_id)
    if not found:
        return None
    # --array gives a pending task its own row, instead of one row for a range of tasks.
    options = ["--array", f"--jobs={job_id}"] if found[2] else [f"--jobs={found[1]}"]
    rows = await slurm.table(_COLUMNS, "squeue", "--all", "--states=all", *options)
    with parsing("squeue"):
        jobs = [_parse(cells) for cells in rows]
    return next((each for each in jobs if job_id in (each.job.id, each.row.number)), None)


async def reread(slurm: SlurmCommands, job: SlurmJob) -> SlurmJob:
    """Return the job as it is now."""
    if found := await find_job(slurm, job.job.id):
        return found
    raise SchedulerError(f"squeue did not list job {job.job.id}")


def _parse(cells: list[str]) -> SlurmJob:
    pairs = zip(_COLUMNS, cells, strict=True)
    value = {column: "" if cell == "(null)" else cell for column, cell in pairs}
    row = read_row(cells[: len(JOB_COLUMNS)])
    return SlurmJob(
        row=row,
        completing=value["State"] == "COMPLETING",
        reason=value["Reason"],
        held=value["PriorityLong"] == "0",
        eligible_at=int(value["EligibleTime"]) if value["EligibleTime"].isdecimal() else 0,
        is_batch=value["BatchFlag"] != "0",
        may_requeue=value["Requeue"] != "0",
        comment=value["Comment"],
        partitions=value["Partition"].split(","),
        nodes=value["NodeList"],
        required_nodes=value["ReqNodes"],
        has_constraint=bool(value["Feature"]),
        in_reservation=bool(value["Reservation"]),
    )


async def excluded_nodes(slurm: SlurmCommands, job: SlurmJob) -> str:
    """Return the job's `--exclude` list, in Slurm's notation."""
    # Slurm 22.05 has no name for this column in `--Format`.
    options = ["--all", "--states=all", "--array", "--noheader", f"--jobs={job.job.id}"]
    text = await slurm.ask("squeue", *options, "--format=excluded=%x")
    found = re.search(r"^excluded=(\S*)$", text or "", re.MULTILINE)
    if not found:
        raise SchedulerError(f"squeue did not list job {job.job.id}")
    return found[1].removeprefix("(null)")


async def log_streams(slurm: SlurmCommands, job: SlurmJob, batch_host: str) -> dict[str, str]:
    """Return the files of the job's StdOut and StdErr, with its script on `batch_host`."""
    row = replace(job.row, batch_host=batch_host)
    argv = ("scontrol", "--all", "--details", "show", "job", row.job.id)
    text = await slurm.ask(*argv, harmless=UNKNOWN_JOB)
    details = read_details(text or "", [row], many_users=False).get(row.number)
    if details is None:
        raise SchedulerError(f"scontrol did not describe job {row.job.id}")
    return details.streams


async def update(
    slurm: SlurmCommands, job: SlurmJob, setting: str, harmless: str | None = None
) -> None:
    """Change one field of the job, given as `Name=value`."""
    # Use the id (12_3), never the number. The number of an array's last task means every task.
    await slurm.ask("scontrol", "update", f"JobId={job.job.id}", setting, harmless=harmless)
