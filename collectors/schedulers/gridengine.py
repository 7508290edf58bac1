"""The client for Grid Engine, which works through qstat, qconf, qacct, qdel and qmod."""

import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from collectors.events import Job
from collectors.requests import Requeue, RequeueJob
from collectors.schedulers import gridengine_output as output
from collectors.schedulers.base import Queue, RunCommand, SchedulerError
from collectors.schedulers.commands import TIMEOUT_S, ask
from collectors.schedulers.gridengine_drain import GridEngineDrain
from collectors.schedulers.gridengine_output import Found, Listing, Resource, Submission
from collectors.schedulers.gridengine_requeue import GridEngineRequeue
from collectors.schedulers.names import check_owner

_TASKS = r"[0-9]{1,10}(-[0-9]{1,10}(:[0-9]{1,10})?)?"
# A job (4), an array task (4.5) or ranges of pending tasks (4.3-9:2,12).
_ID = re.compile(rf"[0-9]{{1,10}}(\.{_TASKS}(,{_TASKS})*)?")
# qstat prints times in the caller's time zone, without naming the zone.
_VARIABLES = {"TZ": "UTC0"}
_CLASSIFY_PATHS = 'for p; do if [ -d "$p" ]; then echo "is folder"; else echo "is file"; fi; done'
_FOLDERS_TIMEOUT_S = 3.0
_MAX_NEW_JOBS = 200  # in one `qstat -j` call
_MAX_SINGLE_QUERIES = 5  # `qstat -j` retries in one poll, and likewise qacct calls
_MAX_TRIES = 3  # polls that look for one job's details, or for its accounting record
_MAX_CACHED_DETAILS = 1000
_ENDED_KEPT_S = 300  # ended jobs stay in the queue as long as they do in Slurm by default

# One execution of a job: its id and its start time. A rescheduled job keeps its id.
_Attempt = tuple[str, float | None]


def _attempt(job: Job) -> _Attempt:
    return job.id, job.started


def _number(job_id: str) -> str:
    return job_id.partition(".")[0]


def _is_range(job_id: str) -> bool:
    return "-" in job_id or "," in job_id


@dataclass
class _Departure:
    """A job that qstat no longer lists.

    The job keeps its last listed state until its final state is known, or `_MAX_TRIES` polls have
    found no accounting record.
    """

    job: Job
    deleted: bool  # by qdel
    time: float  # when the job left the listing, by the monotonic clock
    polls: int = 0


class GridEngine:
    """The `Scheduler` for Grid Engine.

    qstat drops a job as soon as it ends. This class therefore compares successive listings, and
    asks qacct how each missing job ended.
    """

    name = "gridengine"

    def __init__(self, run: RunCommand, gpu_resource: str, *, timeout: float = TIMEOUT_S) -> None:
        self._run = run
        self._gpu_resource = gpu_resource
        self._timeout = timeout
        self._resource: Resource | None = None
        self._resource_known = False
        self._details: dict[_Attempt, dict[str, object]] = {}  # the fields that `qstat -j` adds
        self._detail_queries: Counter[_Attempt] = Counter()
        self._listed: dict[str, Job] = {}
        self._deleted: set[str] = set()
        self._departures: dict[str, _Departure] = {}

    async def queue(self, user: str | None = None) -> Queue:
        listing = await self._listing(user or "*")
        attempts = set(map(_attempt, listing.jobs))
        self._details = {
            attempt: details for attempt, details in self._details.items() if attempt in attempts
        }
        self._detail_queries = Counter(
            {attempt: n for attempt, n in self._detail_queries.items() if attempt in attempts}
        )
        await self._read_missing_details(listing.jobs)
        self._record_departures(listing)
        await self._resolve_final_states()
        departed = [departure.job for departure in self._departures.values()]
        jobs = [*self._listed.values(), *departed]
        return Queue(jobs, listing.nodes, bool(user), listing.closed_nodes)

    async def job(self, job_id: str) -> Job | None:
        if not _ID.fullmatch(job_id):
            return None
        if found := await self._find(job_id):
            return await self._detailed(found)
        departure = self._departures.get(job_id)
        if departure and departure.job.is_over:
            return departure.job
        if _is_range(job_id) and not departure:  # a range's id changes as its tasks start
            return None
        last = departure.job if departure else self._listed.get(job_id)
        record = (await self._accounting_records(_number(job_id))).get(job_id)
        if record and record.get("owner"):
            last = last or Job(
                id=job_id, name=record.get("jobname", ""), user=record["owner"], state="ended"
            )
        if last is None:
            return None
        deleted = departure.deleted if departure else job_id in self._deleted
        return _with_final_state(last, record, deleted=deleted)

    async def end(self, job_id: str, user: str, *, abruptly: bool = False) -> None:
        """Delete the job with qdel. `abruptly` is ignored, because qdel is always abrupt."""
        if not _ID.fullmatch(job_id):  # qdel would treat any other text as a job name
            raise SchedulerError(f"{job_id!r} is not a Grid Engine job id, so nothing was deleted.")
        found = await self._find(job_id, refuse_arrays=True)
        if found is None:
            return
        job = found.job
        check_owner(job_id, job.user, user)
        number, _, tasks = job.id.partition(".")
        # After a comma, qdel would read a task's number as another job's.
        targets = [f"{number}.{span}" for span in tasks.split(",")] if tasks else [number]
        if await self._ask("qdel", "-u", user, *targets, harmless="does not exist") is not None:
            self._deleted.add(job.id)

    async def requeue(self, request: RequeueJob, now: float) -> Requeue:
        async def find(job_id: str) -> Found | None:
            found = await self._find(job_id) if _ID.fullmatch(job_id) else None
            return found and found._replace(job=await self._detailed(found))

        return await GridEngineRequeue(self._ask, find, request, now).step()

    async def drain(self, node: str, reason: str | None) -> str:
        """Disable or enable the node's queues. Grid Engine has no place for a reason."""
        host = GridEngineDrain(self._ask, node, (await self._listing("*")).queue_states)
        return await (host.undrain() if reason is None else host.drain())

    async def _detailed(self, found: Found) -> Job:
        job = found.job
        if job.started and _attempt(job) not in self._details:
            # `queue` prunes the cache, but most collectors never call it.
            if len(self._details) >= _MAX_CACHED_DETAILS:
                del self._details[next(iter(self._details))]
            await self._locate_files([(job, found.submission)])
        return self._with_details(job)

    async def _ask(self, *argv: str, harmless: str | None = None) -> str | None:
        return await ask(self._run, argv, _VARIABLES, self._timeout, harmless=harmless)

    async def _listing(self, user: str) -> Listing:
        if not self._resource_known:
            complexes = await self._ask("qconf", "-sc", harmless="denied")
            self._resource = output.read_resource(complexes or "", self._gpu_resource)
            self._resource_known = True
        wanted = "h_rt,s_rt" + (f",{self._resource.name}" if self._resource else "")
        text = await self._ask("qstat", "-xml", "-r", "-u", user, "-s", "a", "-F", wanted)
        return output.read_listing(text or "", self._resource)

    async def _submissions(self, numbers: list[str]) -> dict[str, Submission]:
        text = await self._ask("qstat", "-xml", "-j", ",".join(dict.fromkeys(numbers)))
        return output.read_submissions(text or "")

    async def _find(self, job_id: str, *, refuse_arrays: bool = False) -> Found | None:
        number = _number(job_id)
        submission = (await self._submissions([number])).get(number)
        if submission is None:
            return None
        listing = await self._listing(submission.owner)
        jobs = [job for job in listing.jobs if _number(job.id) == number]
        for job in jobs:
            if job_id in (job.id, *job.aliases):
                return Found(job, submission, listing.entries[job.id])
            if _is_in_range(job_id, job.id):
                task = job.model_copy(update={"id": job_id})
                return Found(task, submission, listing.entries[job.id])
        if jobs and job_id == number and refuse_arrays:
            raise SchedulerError(
                f"Job {job_id} is an array, so nothing was deleted. Name a task: {job_id}.N."
            )
        return None

    async def _read_missing_details(self, jobs: list[Job]) -> None:
        """Query the details of started jobs that lack them, with a bounded number of commands."""
        lacking_details = [
            job for job in jobs if job.started and _attempt(job) not in self._details
        ]
        never_queried = [
            job for job in lacking_details if _attempt(job) not in self._detail_queries
        ][:_MAX_NEW_JOBS]
        # Retry jobs one at a time, because one job with malformed XML spoils its whole batch.
        retries = [
            [job] for job in lacking_details if 0 < self._detail_queries[_attempt(job)] < _MAX_TRIES
        ]
        with suppress(SchedulerError):  # the queue is valid without details; the next poll retries
            for batch in filter(None, [never_queried, *retries[:_MAX_SINGLE_QUERIES]]):
                self._detail_queries.update(map(_attempt, batch))
                found = await self._submissions([_number(job.id) for job in batch])
                await self._locate_files(
                    [(job, found[_number(job.id)]) for job in batch if _number(job.id) in found]
                )

    async def _locate_files(self, jobs: list[tuple[Job, Submission]]) -> None:
        """Work out each job's log paths and working folder, and cache them."""
        choices = [output.log_paths(job, submission) for job, submission in jobs]
        ambiguous = list(
            {path for streams in choices for path, file_inside in streams if path != file_inside}
        )
        folders = await self._folders(ambiguous) if ambiguous else set()
        for (job, submission), streams in zip(jobs, choices, strict=True):
            logs = dict.fromkeys(
                file_inside if path in folders else path for path, file_inside in streams
            )
            self._details[_attempt(job)] = {
                "logs": list(logs),
                "workdir": submission.workdir or None,
            }

    async def _folders(self, paths: list[str]) -> set[str]:
        """Return which paths are folders. `qsub -o PATH` accepts either a file or a folder."""
        argv = ["sh", "-c", _CLASSIFY_PATHS, "sh", *paths]
        with suppress(SchedulerError):
            text = await ask(self._run, argv, {}, _FOLDERS_TIMEOUT_S)
            kinds = re.findall(r"^is (folder|file)$", text or "", re.MULTILINE)
            return {path for path, kind in zip(paths, kinds, strict=False) if kind == "folder"}
        return set()

    def _with_details(self, job: Job) -> Job:
        """Return the job with its cached details, and with the restarts that polls have seen."""
        changes = self._details.get(_attempt(job), {})
        if job.restarts and (last := self._listed.get(job.id)) and last.restarts:
            rescheduled = last.started is not None and last.started != job.started
            changes = {**changes, "restarts": last.restarts + rescheduled}
        return job.model_copy(update=changes)

    def _record_departures(self, listing: Listing) -> None:
        """Record the jobs that have left the listing, and forget those that ended long ago."""
        now = time.monotonic()
        listed = {job.id: self._with_details(job) for job in listing.jobs}
        ranges_by_number: dict[str, list[str]] = {}
        for job in listing.jobs:
            job_ranges = ranges_by_number.setdefault(_number(job.id), [])
            if _is_range(job.id):
                job_ranges.append(job.id)
        for job_id, job in self._listed.items():
            ranges = ranges_by_number.get(_number(job_id))
            # An id can vanish without its job ending. A range of pending tasks changes its id as
            # the tasks start, and a rescheduled task rejoins a range.
            moved = ranges is not None and (
                _is_range(job_id) or any(_is_in_range(job_id, range_id) for range_id in ranges)
            )
            if job_id not in listed and not moved:
                self._departures[job_id] = _Departure(job, job_id in self._deleted, now)
        self._departures = {
            job_id: departure
            for job_id, departure in self._departures.items()
            if job_id not in listed
            and (not departure.job.is_over or now - departure.time < _ENDED_KEPT_S)
        }
        self._deleted = (self._deleted & listed.keys()) | listing.being_deleted
        self._listed = listed

    async def _resolve_final_states(self) -> None:
        """Ask qacct how the departed jobs ended.

        The accounting file is written late, so a job is tried on several polls. qacct reads the
        whole file on each call, so the calls in one poll are limited.
        """
        unresolved = [
            departure for departure in self._departures.values() if not departure.job.is_over
        ]
        # Jobs that ran come first, because most jobs that never started have no record.
        ordered = sorted(unresolved, key=lambda departure: departure.job.started is None)
        numbers = list(dict.fromkeys(_number(departure.job.id) for departure in ordered))
        deadline = time.monotonic() + self._timeout / 2
        records: dict[str, dict[str, str]] = {}
        for number in numbers[:_MAX_SINGLE_QUERIES]:
            if time.monotonic() < deadline:
                records |= await self._accounting_records(number)
        for departure in unresolved:
            departure.polls += 1
            record = records.get(departure.job.id)
            if record or departure.deleted or departure.polls >= _MAX_TRIES:
                departure.job = _with_final_state(departure.job, record, deleted=departure.deleted)

    async def _accounting_records(self, number: str) -> dict[str, dict[str, str]]:
        with suppress(SchedulerError):  # many hosts cannot read the accounting file
            return output.read_endings(await self._ask("qacct", "-j", number) or "")
        return {}


def _with_final_state(job: Job, record: dict[str, str] | None, *, deleted: bool) -> Job:
    if record and record.get("owner") == job.user:  # job numbers are reused
        state = output.final_state(record, deleted=deleted)
    else:
        state = "cancelled" if deleted else "ended"
    return job.model_copy(update={"state": state, "ends_by": None})


def _is_in_range(job_id: str, range_id: str) -> bool:
    """Return whether a task such as `4.5` is in a range such as `4.3-9:2`."""
    number, _, task = job_id.partition(".")
    if not task.isdecimal() or _number(range_id) != number:
        return False
    spans = re.findall(r"[.,](\d{1,10})(?:-(\d{1,10})(?::([1-9]\d{0,9}))?)?", range_id)
    return any(
        int(task) in range(int(first), int(last or first) + 1, int(step or 1))
        for first, last, step in spans
    )
