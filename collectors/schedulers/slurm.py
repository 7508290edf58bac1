"""Slurm, through squeue, sinfo, scontrol and scancel."""

import asyncio
import re
import secrets
import time
from collections import Counter
from contextlib import suppress

from collectors.events import Job
from collectors.schedulers import slurm_output as output
from collectors.schedulers.base import Queue, RunCommand, SchedulerError
from collectors.schedulers.commands import TIMEOUT_S, ask
from collectors.schedulers.names import check_owner
from collectors.schedulers.slurm_output import Details, Node, Row

_ID = re.compile(r"([0-9]{1,10})(_[0-9]{1,10}|\+[0-9]{1,3}|_\[[0-9,:-]+(\.\.\.)?\])?")
_TASK = re.compile(r"[0-9]+_[0-9]+")
_VARIABLES = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
# A user's shell may set these, and each silently changes what a command lists or cancels.
_UNWANTED = {
    "squeue": "ACCOUNT ARRAY ARRAY_UNIQUE FEDERATION FORMAT FORMAT2 LICENSES NAMES PARTITION "
    "PRIORITY QOS SIBLING SORT STATES USERS",
    "sinfo": "FEDERATION FORMAT PARTITION SORT",
    "scancel": "ACCOUNT BATCH CTLD FULL HURRY INTERACTIVE NAME PARTITION QOS STATE USER WCKEY",
    "scontrol": "FEDERATION SIBLING",
}
_UNKNOWN_JOB = "Invalid job id specified"
_SIGVTALRM = 26
_DELIVERY_S = 1.0
_MOST_SINGLE_QUERIES = 10
_MOST_TRIES = 3
_MOST_REMEMBERED = 1000

_Life = tuple[str, float | None]  # a requeued job keeps its number


def _life(row: Row) -> _Life:
    return row.number, row.job.started


class Slurm:
    name = "slurm"

    def __init__(self, run: RunCommand, *, timeout: float = TIMEOUT_S) -> None:
        self._run = run
        self._timeout = timeout
        self._details: dict[_Life, Details] = {}
        self._tries: Counter[_Life] = Counter()
        self._nodes: dict[str, Node] = {}
        self._private: bool | None = None
        self._me = ""

    async def queue(self, user: str | None = None) -> Queue:
        rows = await (self._rows(f"--user={user}") if user else self._rows())
        if not (user and self._nodes):
            await self._read_nodes()
        lives = set(map(_life, rows))
        self._details = {life: each for life, each in self._details.items() if life in lives}
        self._tries = Counter({life: n for life, n in self._tries.items() if life in lives})
        with suppress(SchedulerError):  # the queue stands, and the next poll asks again
            await self._read_new(rows, at_once=not user)
        with suppress(SchedulerError):
            await self._read_privacy()
        if any(row.job.user != self._me for row in rows):
            self._private = False  # operators see every job, whatever the setting
        return Queue(
            jobs=[self._in_full(row) for row in rows],
            nodes={name: node.out_of_service for name, node in self._nodes.items()},
            only_mine=bool(user or self._private),
        )

    async def job(self, job_id: str) -> Job | None:
        row = await self._find(job_id)
        if row is None:
            return None
        if not self._nodes:
            await self._read_nodes()
        if row.job.started and _life(row) not in self._details:
            if len(self._details) >= _MOST_REMEMBERED:  # a node's collector never polls
                del self._details[next(iter(self._details))]
            await self._read_one(row)
        return self._in_full(row)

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
        # Given --user, scancel takes one waiting task to mean every task that waits with it.
        waiting_task = row.job.state == "pending" and _TASK.fullmatch(row.job.id)
        guard = [] if waiting_task else [f"--user={user}"]
        if abruptly and row.job.state == "running":
            # scancel turns KILL into its usual TERM. No trainer catches this one, and it is fatal.
            # The steps get it first: once the batch script dies, Slurm sends them SIGTERM.
            for reach in ([], ["--full"]):
                with suppress(SchedulerError):
                    await self._ask("scancel", *guard, *reach, f"--signal={_SIGVTALRM}", row.job.id)
                    await asyncio.sleep(_DELIVERY_S)
        # Never the number: for an array's last task it means every task, and for others none.
        await self._ask("scancel", *guard, row.job.id)

    async def _ask(self, *argv: str, harmless: str | None = None) -> str | None:
        unwanted = [f"{argv[0].upper()}_{name}" for name in _UNWANTED.get(argv[0], "").split()]
        return await ask(
            self._run, argv, _VARIABLES, self._timeout, without=unwanted, harmless=harmless
        )

    async def _rows(self, *options: str) -> list[Row]:
        mark = secrets.token_hex(6)
        columns = output.table_format(output.JOB_COLUMNS, mark)
        argv = ("squeue", "--all", "--states=all", *options, f"--Format={columns}")
        text = await self._ask(*argv, harmless=_UNKNOWN_JOB if options else None)
        return [] if text is None else output.read_jobs(text, mark)

    async def _find(self, job_id: str) -> Row | None:
        found = _ID.fullmatch(job_id)
        if not found:
            return None
        if _TASK.fullmatch(job_id):
            rows = await self._rows("--array", f"--jobs={job_id}")  # it may wait within a range
        else:
            rows = await self._rows(f"--jobs={found[1]}")
        return next((row for row in rows if job_id in (row.job.id, row.number)), None)

    async def _read_nodes(self) -> None:
        mark = secrets.token_hex(6)
        columns = output.table_format(output.NODE_COLUMNS, mark)
        with suppress(SchedulerError):  # PrivateData=nodes refuses this, and still shows jobs
            text = await self._ask("sinfo", "--all", "--Node", f"--Format={columns}")
            self._nodes = output.read_nodes(text or "", mark)

    async def _read_new(self, rows: list[Row], *, at_once: bool) -> None:
        def unread() -> list[Row]:
            started = (row for row in rows if row.job.started and _life(row) not in self._details)
            return [row for row in started if self._tries[_life(row)] < _MOST_TRIES]

        deadline = time.monotonic() + self._timeout
        fresh = [row for row in unread() if _life(row) not in self._tries]
        if at_once and len(fresh) > _MOST_SINGLE_QUERIES:
            self._tries.update(map(_life, fresh))
            text = await self._ask("scontrol", "--all", "--details", "show", "job")
            self._keep(text or "", fresh, many_users=True)
        for row in sorted(unread(), key=lambda row: row.job.is_over)[:_MOST_SINGLE_QUERIES]:
            if time.monotonic() > deadline:
                break
            await self._read_one(row)
            self._tries[_life(row)] += 1

    async def _read_one(self, row: Row) -> None:
        target = row.job.id if "_" in row.job.id else row.number
        argv = ("scontrol", "--all", "--details", "show", "job", target)
        self._keep(await self._ask(*argv, harmless=_UNKNOWN_JOB) or "", [row], many_users=False)

    def _keep(self, text: str, rows: list[Row], *, many_users: bool) -> None:
        found = output.read_details(text, rows, many_users=many_users)
        self._details |= {_life(row): found[row.number] for row in rows if row.number in found}

    async def _read_privacy(self) -> None:
        if self._private is None:
            self._me = (await self._ask("id", "-un") or "").strip().rpartition("\n")[2]
            settings = "" if self._me == "root" else await self._ask("scontrol", "show", "config")
            self._private = bool(re.search(r"^PrivateData *=.*\bjobs", settings or "", re.M))

    def _in_full(self, row: Row) -> Job:
        details = self._details.get(_life(row))
        if details is None:
            return row.job
        # While a job completes, squeue lists only the nodes that have yet to finish.
        gpus: dict[str, int | None] = {**row.job.gpus, **details.gpus}
        for name, count in gpus.items():
            if count == 0 and name in self._nodes and not self._nodes[name].has_gpus:
                gpus[name] = None  # Slurm knows of no GPUs there, so a job cannot ask for one
        changes = {"gpus": gpus, "shares_gpus": details.shares_gpus, "logs": list(details.logs)}
        return row.job.model_copy(update=changes)
