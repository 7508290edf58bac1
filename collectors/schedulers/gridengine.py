"""Grid Engine, through qstat, qconf, qacct and qdel."""

import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from collectors.events import Job
from collectors.schedulers import gridengine_output as output
from collectors.schedulers.base import Queue, RunCommand, SchedulerError
from collectors.schedulers.commands import TIMEOUT_S, ask
from collectors.schedulers.gridengine_output import Listing, Resource, Submission
from collectors.schedulers.names import check_owner

_TASKS = r"[0-9]{1,10}(-[0-9]{1,10}(:[0-9]{1,10})?)?"
_ID = re.compile(rf"[0-9]{{1,10}}(\.{_TASKS}(,{_TASKS})*)?")
# qstat prints times in the caller's zone, and does not say which.
_VARIABLES = {"TZ": "UTC0"}
_WHICH_ARE_FOLDERS = (
    'for p; do if [ -d "$p" ]; then echo "is folder"; else echo "is file"; fi; done'
)
_FOLDERS_TIMEOUT_S = 3.0
_MOST_NEW_JOBS = 200
_MOST_SINGLE_QUERIES = 5
_MOST_TRIES = 3
_MOST_REMEMBERED = 1000
_ENDED_KEPT_S = 300  # as long as Slurm keeps them

_Life = tuple[str, float | None]  # a rescheduled job keeps its id


def _life(job: Job) -> _Life:
    return job.id, job.started


def _number(job_id: str) -> str:
    return job_id.partition(".")[0]


def _is_range(job_id: str) -> bool:
    return "-" in job_id or "," in job_id


@dataclass
class _Departure:
    """A job that has left the queue. It keeps its last state until we know, or give up on, how."""

    job: Job
    deleted: bool
    time: float
    polls: int = 0


class GridEngine:
    name = "gridengine"

    def __init__(self, run: RunCommand, gpu_resource: str, *, timeout: float = TIMEOUT_S) -> None:
        self._run = run
        self._gpu_resource = gpu_resource
        self._timeout = timeout
        self._resource: Resource | None = None
        self._resource_known = False
        self._files: dict[_Life, dict[str, object]] = {}  # the fields that `qstat -j` adds
        self._tries: Counter[_Life] = Counter()
        self._listed: dict[str, Job] = {}
        self._deleted: set[str] = set()
        self._departures: dict[str, _Departure] = {}

    async def queue(self, user: str | None = None) -> Queue:
        listing = await self._listing(user or "*")
        lives = set(map(_life, listing.jobs))
        self._files = {life: each for life, each in self._files.items() if life in lives}
        self._tries = Counter({life: n for life, n in self._tries.items() if life in lives})
        await self._read_new(listing.jobs)
        self._note_departures(listing)
        await self._settle_departures()
        left = [departure.job for departure in self._departures.values()]
        return Queue([*self._listed.values(), *left], listing.nodes, only_mine=bool(user))

    async def job(self, job_id: str) -> Job | None:
        if not _ID.fullmatch(job_id):
            return None
        if found := await self._find(job_id):
            job, submission = found
            if job.started and _life(job) not in self._files:
                if len(self._files) >= _MOST_REMEMBERED:  # a node's collector never polls
                    del self._files[next(iter(self._files))]
                await self._locate_files([(job, submission)])
            return self._in_full(job)
        departure = self._departures.get(job_id)
        if departure and departure.job.is_over:
            return departure.job
        if _is_range(job_id) and not departure:  # its id changes as its tasks start
            return None
        last = departure.job if departure else self._listed.get(job_id)
        record = (await self._endings(_number(job_id))).get(job_id)
        if record and record.get("owner"):
            last = last or Job(
                id=job_id, name=record.get("jobname", ""), user=record["owner"], state="ended"
            )
        return last and _ended(
            last, record, deleted=departure.deleted if departure else job_id in self._deleted
        )

    async def end(self, job_id: str, user: str, *, abruptly: bool = False) -> None:
        """qdel is always abrupt."""
        if not _ID.fullmatch(job_id):  # qdel would take it for a job's name
            raise SchedulerError(f"{job_id!r} is not a Grid Engine job id, so nothing was deleted.")
        found = await self._find(job_id, refuse_arrays=True)
        if found is None:
            return
        job = found[0]
        check_owner(job_id, job.user, user)
        number, _, tasks = job.id.partition(".")
        # After a comma, qdel would read a task's number as another job's.
        targets = [f"{number}.{each}" for each in tasks.split(",")] if tasks else [number]
        if await self._ask("qdel", "-u", user, *targets, harmless="does not exist") is not None:
            self._deleted.add(job.id)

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

    async def _find(
        self, job_id: str, *, refuse_arrays: bool = False
    ) -> tuple[Job, Submission] | None:
        number = _number(job_id)
        submission = (await self._submissions([number])).get(number)
        if submission is None:
            return None
        jobs = [x for x in (await self._listing(submission.owner)).jobs if _number(x.id) == number]
        for job in jobs:
            if job_id in (job.id, *job.aliases):
                return job, submission
            if _waits_within(job_id, job.id):
                return job.model_copy(update={"id": job_id}), submission
        if jobs and job_id == number and refuse_arrays:
            raise SchedulerError(
                f"Job {job_id} is an array, so nothing was deleted. Name a task: {job_id}.N."
            )
        return None

    async def _read_new(self, jobs: list[Job]) -> None:
        unread = [job for job in jobs if job.started and _life(job) not in self._files]
        fresh = [job for job in unread if _life(job) not in self._tries][:_MOST_NEW_JOBS]
        # Singly the second time, so that one job that qstat garbles costs no other its details.
        again = [[job] for job in unread if 0 < self._tries[_life(job)] < _MOST_TRIES]
        with suppress(SchedulerError):  # the queue stands, and the next poll asks again
            for batch in filter(None, [fresh, *again[:_MOST_SINGLE_QUERIES]]):
                self._tries.update(map(_life, batch))
                found = await self._submissions([_number(job.id) for job in batch])
                await self._locate_files(
                    [(job, found[_number(job.id)]) for job in batch if _number(job.id) in found]
                )

    async def _locate_files(self, jobs: list[tuple[Job, Submission]]) -> None:
        choices = [output.log_paths(job, submission) for job, submission in jobs]
        doubtful = list({path for each in choices for path, within in each if path != within})
        folders = await self._folders(doubtful) if doubtful else set()
        for (job, submission), each in zip(jobs, choices, strict=True):
            logs = dict.fromkeys(within if path in folders else path for path, within in each)
            self._files[_life(job)] = {"logs": list(logs), "workdir": submission.workdir or None}

    async def _folders(self, paths: list[str]) -> set[str]:
        """`-o logs` names a file or a folder, and only the file system knows which."""
        argv = ["sh", "-c", _WHICH_ARE_FOLDERS, "sh", *paths]
        with suppress(SchedulerError):
            text = await ask(self._run, argv, {}, _FOLDERS_TIMEOUT_S)
            kinds = re.findall(r"^is (folder|file)$", text or "", re.MULTILINE)
            return {path for path, kind in zip(paths, kinds, strict=False) if kind == "folder"}
        return set()

    def _in_full(self, job: Job) -> Job:
        return job.model_copy(update=self._files.get(_life(job)))

    def _note_departures(self, listing: Listing) -> None:
        now = time.monotonic()
        listed = {job.id: self._in_full(job) for job in listing.jobs}
        waiting: dict[str, list[str]] = {}
        for job in listing.jobs:
            waiting.setdefault(_number(job.id), []).extend([job.id] if _is_range(job.id) else [])
        for job_id, job in self._listed.items():
            ranges = waiting.get(_number(job_id))
            # A range changes its id as its tasks start, and a rescheduled task rejoins one.
            moved = ranges is not None and (
                _is_range(job_id) or any(_waits_within(job_id, each) for each in ranges)
            )
            if job_id not in listed and not moved:
                self._departures[job_id] = _Departure(job, job_id in self._deleted, now)
        self._departures = {
            job_id: each
            for job_id, each in self._departures.items()
            if job_id not in listed and (not each.job.is_over or now - each.time < _ENDED_KEPT_S)
        }
        self._deleted = (self._deleted & listed.keys()) | listing.being_deleted
        self._listed = listed

    async def _settle_departures(self) -> None:
        """The accounting file is written late, and qacct reads all of it each time."""
        unsettled = [each for each in self._departures.values() if not each.job.is_over]
        # Those that ran come first: most of the others have no record.
        ordered = sorted(unsettled, key=lambda each: each.job.started is None)
        numbers = list(dict.fromkeys(_number(each.job.id) for each in ordered))
        deadline = time.monotonic() + self._timeout / 2
        records: dict[str, dict[str, str]] = {}
        for number in numbers[:_MOST_SINGLE_QUERIES]:
            if time.monotonic() < deadline:
                records |= await self._endings(number)
        for each in unsettled:
            each.polls += 1
            record = records.get(each.job.id)
            if record or each.deleted or each.polls >= _MOST_TRIES:
                each.job = _ended(each.job, record, deleted=each.deleted)

    async def _endings(self, number: str) -> dict[str, dict[str, str]]:
        with suppress(SchedulerError):  # many hosts cannot read the accounting file
            return output.read_endings(await self._ask("qacct", "-j", number) or "")
        return {}


def _ended(job: Job, record: dict[str, str] | None, *, deleted: bool) -> Job:
    if record and record.get("owner") == job.user:  # numbers are reused
        state = output.final_state(record, deleted=deleted)
    else:
        state = "cancelled" if deleted else "ended"
    return job.model_copy(update={"state": state, "ends_by": None})


def _waits_within(job_id: str, range_id: str) -> bool:
    """Whether a task such as 4.5 is one of 4.3-9:2."""
    number, _, task = job_id.partition(".")
    if not task.isdecimal() or _number(range_id) != number:
        return False
    spans = re.findall(r"[.,](\d{1,10})(?:-(\d{1,10})(?::([1-9]\d{0,9}))?)?", range_id)
    return any(int(task) in range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in spans)
