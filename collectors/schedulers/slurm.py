"""The client for Slurm, which works through squeue, sinfo, scontrol and scancel."""

import asyncio
import re
import secrets
import time
from collections import Counter
from contextlib import suppress

from collectors.events import Job
from collectors.host.files import printable
from collectors.requests import Requeue, RequeueJob
from collectors.schedulers import slurm_nodes
from collectors.schedulers import slurm_output as output
from collectors.schedulers.base import Queue, RunCommand, SchedulerError
from collectors.schedulers.commands import TIMEOUT_S
from collectors.schedulers.names import check_owner
from collectors.schedulers.slurm_commands import UNKNOWN_JOB, SlurmCommands
from collectors.schedulers.slurm_output import Details, Node, Row
from collectors.schedulers.slurm_requeue import SlurmRequeue

# A job (12), an array task (12_3), a heterogeneous component (12+0) or pending tasks (12_[3-9]).
_ID = re.compile(r"([0-9]{1,10})(_[0-9]{1,10}|\+[0-9]{1,3}|_\[[0-9,:-]+(\.\.\.)?\])?")
_TASK = re.compile(r"[0-9]+_[0-9]+")
_SIGVTALRM = 26
_SIGNAL_DELIVERY_S = 1.0
_MAX_SINGLE_QUERIES = 10  # `scontrol show job ID` calls in one poll
_MAX_DETAIL_QUERIES = 3  # for one job, over all polls
_MAX_CACHED_DETAILS = 1000

# One execution of a job: its number and its start time. A requeued job keeps its number.
_Attempt = tuple[str, float | None]


def _attempt(row: Row) -> _Attempt:
    return row.number, row.job.started


class Slurm:
    """The `Scheduler` for Slurm.

    Every poll lists the jobs with squeue. A job's GPUs and log paths come from scontrol, and are
    cached once the job has started.
    """

    name = "slurm"

    def __init__(self, run: RunCommand, *, timeout: float = TIMEOUT_S) -> None:
        self._commands = SlurmCommands(run, timeout)
        self._ask = self._commands.ask
        self._timeout = timeout
        self._details: dict[_Attempt, Details] = {}
        self._detail_queries: Counter[_Attempt] = Counter()
        self._nodes: dict[str, Node] = {}
        self._jobs_are_private: bool | None = None
        self._own_user = ""

    async def queue(self, user: str | None = None) -> Queue:
        filters = [f"--user={user}"] if user else []
        rows = await self._rows(*filters)
        if not user or not self._nodes:
            await self._read_nodes()
        attempts = set(map(_attempt, rows))
        self._details = {
            attempt: details for attempt, details in self._details.items() if attempt in attempts
        }
        self._detail_queries = Counter(
            {attempt: n for attempt, n in self._detail_queries.items() if attempt in attempts}
        )
        with suppress(SchedulerError):  # the queue is valid without details; the next poll retries
            await self._read_missing_details(rows, allow_bulk=not user)
        with suppress(SchedulerError):
            await self._read_privacy()
        if any(row.job.user != self._own_user for row in rows):
            self._jobs_are_private = False  # operators see every job, despite PrivateData
        return Queue(
            jobs=[self._with_details(row) for row in rows],
            nodes={name: node.out_of_service for name, node in self._nodes.items()},
            only_mine=bool(user or self._jobs_are_private),
            closed_nodes={name: node.closed for name, node in self._nodes.items() if node.closed},
        )

    async def job(self, job_id: str) -> Job | None:
        row = await self._find(job_id)
        if row is None:
            return None
        if not self._nodes:
            await self._read_nodes()
        if row.job.started and _attempt(row) not in self._details:
            # `queue` prunes the cache, but most collectors never call it.
            if len(self._details) >= _MAX_CACHED_DETAILS:
                del self._details[next(iter(self._details))]
            await self._read_details(row)
        return self._with_details(row)

    async def end(self, job_id: str, user: str, *, abruptly: bool = False) -> None:
        if not _ID.fullmatch(job_id) or "..." in job_id:
            raise SchedulerError(f"{job_id!r} is not a Slurm job id, so nothing was cancelled.")
        row = await self._find(job_id)
        if row is None or row.job.is_over:
            return
        check_owner(job_id, row.job.user, user)
        if "[" in row.job.id and job_id != row.job.id:
            raise SchedulerError(
                f"Job {job_id} is an array, so nothing was cancelled. Name a task: {job_id}_N."
            )
        # With --user, scancel cancels all of an array's pending tasks when given just one of them.
        waiting_task = row.job.state == "pending" and _TASK.fullmatch(row.job.id)
        user_filter = [] if waiting_task else [f"--user={user}"]
        if abruptly and row.job.state == "running":
            # scancel turns SIGKILL into an ordinary cancel, which begins with SIGTERM. SIGVTALRM
            # is fatal too, and no trainer catches it. The steps are signalled before the batch
            # script (--full), because Slurm sends them SIGTERM as soon as the script dies.
            for scope in ([], ["--full"]):
                with suppress(SchedulerError):
                    options = [*user_filter, *scope, f"--signal={_SIGVTALRM}"]
                    await self._ask("scancel", *options, row.job.id)
                    await asyncio.sleep(_SIGNAL_DELIVERY_S)
        # Use the id (12_3), never `row.number`. To scancel, the number of an array's last task
        # means every task, and the number of any other task means no task.
        await self._ask("scancel", *user_filter, row.job.id)

    async def requeue(self, request: RequeueJob, now: float) -> Requeue:
        return await SlurmRequeue(self._commands, request, now).step()

    async def drain(self, node: str, reason: str | None) -> str:
        if reason is None:
            return await slurm_nodes.undrain(self._commands, node)
        return await slurm_nodes.drain(self._commands, node, reason)

    async def _rows(self, *options: str) -> list[Row]:
        marker = secrets.token_hex(6)
        columns = output.table_format(output.JOB_COLUMNS, marker)
        argv = ("squeue", "--all", "--states=all", *options, f"--Format={columns}")
        text = await self._ask(*argv, harmless=UNKNOWN_JOB if options else None)
        return [] if text is None else output.read_jobs(text, marker)

    async def _find(self, job_id: str) -> Row | None:
        found = _ID.fullmatch(job_id)
        if not found:
            return None
        if _TASK.fullmatch(job_id):
            # --array gives a pending task its own row, instead of one row for a range of tasks.
            rows = await self._rows("--array", f"--jobs={job_id}")
        else:
            rows = await self._rows(f"--jobs={found[1]}")
        return next((row for row in rows if job_id in (row.job.id, row.number)), None)

    async def _read_nodes(self) -> None:
        marker = secrets.token_hex(6)
        columns = output.table_format(output.NODE_COLUMNS, marker)
        with suppress(SchedulerError):  # under PrivateData=nodes, sinfo fails but squeue works
            text = await self._ask("sinfo", "--all", "--Node", f"--Format={columns}")
            self._nodes = output.read_nodes(printable(text or ""), marker)

    async def _read_missing_details(self, rows: list[Row], *, allow_bulk: bool) -> None:
        """Query the details of started jobs that lack them, with a bounded number of commands."""

        def lacking_details() -> list[Row]:
            started = (
                row for row in rows if row.job.started and _attempt(row) not in self._details
            )
            return [
                row for row in started if self._detail_queries[_attempt(row)] < _MAX_DETAIL_QUERIES
            ]

        deadline = time.monotonic() + self._timeout
        never_queried = [
            row for row in lacking_details() if _attempt(row) not in self._detail_queries
        ]
        if allow_bulk and len(never_queried) > _MAX_SINGLE_QUERIES:
            self._detail_queries.update(map(_attempt, never_queried))
            text = await self._ask("scontrol", "--all", "--details", "show", "job")
            self._store_details(text or "", never_queried, many_users=True)
        for row in sorted(lacking_details(), key=lambda row: row.job.is_over)[:_MAX_SINGLE_QUERIES]:
            if time.monotonic() > deadline:
                break
            await self._read_details(row)
            self._detail_queries[_attempt(row)] += 1

    async def _read_details(self, row: Row) -> None:
        target = row.job.id if "_" in row.job.id else row.number
        argv = ("scontrol", "--all", "--details", "show", "job", target)
        self._store_details(
            await self._ask(*argv, harmless=UNKNOWN_JOB) or "", [row], many_users=False
        )

    def _store_details(self, text: str, rows: list[Row], *, many_users: bool) -> None:
        found = output.read_details(text, rows, many_users=many_users)
        self._details |= {_attempt(row): found[row.number] for row in rows if row.number in found}

    async def _read_privacy(self) -> None:
        """Find out, once, whether PrivateData hides other users' jobs from this user."""
        if self._jobs_are_private is None:
            self._own_user = (await self._ask("id", "-un") or "").strip().rpartition("\n")[2]
            settings = (
                "" if self._own_user == "root" else await self._ask("scontrol", "show", "config")
            )
            self._jobs_are_private = bool(
                re.search(r"^PrivateData *=.*\bjobs", settings or "", re.M)
            )

    def _with_details(self, row: Row) -> Job:
        """Return the row's job, with its GPUs and log paths if they are cached."""
        details = self._details.get(_attempt(row))
        job = row.job
        if not job.name.isascii():  # the row keeps the exact name, which a log's path may contain
            job = job.model_copy(update={"name": printable(job.name)})
        if details is None:
            return job
        # While a job completes, squeue lists only the nodes that have yet to finish.
        gpus: dict[str, int | None] = {**row.job.gpus, **details.gpus}
        for name, count in gpus.items():
            if count == 0 and name in self._nodes and not self._nodes[name].has_gpus:
                gpus[name] = None  # unknown: Slurm manages no GPUs there, so no job can request any
        changes = {"gpus": gpus, "shares_gpus": details.shares_gpus, "logs": list(details.logs)}
        return job.model_copy(update=changes | {"had_gpus": details.had_gpus})
