"""Selects the jobs that hold GPUs and have no process on one yet, so that their logs are read.

A job is followed from its start until one of its processes reaches a GPU, and never again after
that. The bot decides whether such a job is a run, since only it knows of the job's other nodes.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from collectors.events import Job
from collectors.host.lanes import Lane
from collectors.host.owners import Owner, owner_named
from collectors.host.processes import ProcessId
from collectors.run_files.job_source import JobSource
from collectors.runs.batch_jobs import BatchJob
from collectors.runs.tracker import RunSnapshot
from collectors.schedulers.base import Queue, SchedulerError
from collectors.schedulers.poller import JobPoller

_RETRY_LOOKUP_S = 60.0
_MAX_LOOKUPS_AT_ONCE = 4
_MAX_FAILED_JOBS = 200  # whose logs are read after one poll of the queue
_FAILURES = ("failed", "host_oom")

# One execution of a job: its id and its start time. A requeued job keeps its id.
_Attempt = tuple[str, float | None]


@dataclass
class _LocalJob:
    """A batch job on this node, and what has been learnt about it."""

    found: BatchJob
    lookup: asyncio.Task[None] | None = None
    retry_at: float = 0.0
    job: Job | None = None  # the scheduler's answer
    owner: Owner | None = None
    source: JobSource | None = None
    reached_gpus: bool = False

    @property
    def is_being_looked_up(self) -> bool:
        return self.lookup is not None and not self.lookup.done()


class GpuJobs:
    """Turns the jobs on this node, and those that failed unseen, into `JobSource`s."""

    def __init__(self, node: str, began: float, has_collector: Callable[[str], bool]) -> None:
        self._node, self._began, self._has_collector = node, began, has_collector
        self._local: dict[ProcessId, _LocalJob] = {}  # by the job's daemon
        self._lookup_slots = asyncio.Semaphore(_MAX_LOOKUPS_AT_ONCE)
        self._lane = Lane()  # for the name service, which may block
        self._queue: Queue | None = None  # the last one that was searched for failed jobs
        self._followed: set[_Attempt] = set()
        self._search: asyncio.Task[list[JobSource]] | None = None

    @property
    def complete(self) -> bool:
        """Whether the scheduler has been asked about every job on this node."""
        return not any(each.is_being_looked_up for each in self._local.values())

    def select(
        self, census: RunSnapshot, jobs: JobPoller
    ) -> tuple[list[JobSource], dict[str, list[str]]]:
        """Return the jobs to follow, and those whose trainings have just taken over.

        The second result maps the id of each such job's run to the ids of its trainings.
        """
        running = {found.daemon: found for found in census.batch_jobs}
        for key, found in running.items():
            self._local.setdefault(key, _LocalJob(found)).found = found
        on_gpus = {key: run.job.job for key, run in census.runs.items() if run.job}
        sources, replaced = [], {}
        for key, local in list(self._local.items()):
            ids = [local.found.id, *((local.job.id, *local.job.aliases) if local.job else ())]
            trainings = [run_id for run_id, job_id in on_gpus.items() if job_id in ids]
            local.reached_gpus |= bool(trainings)
            if local.reached_gpus and local.source:
                replaced[local.source.id] = trainings
                local.source = None
            # A job that has ended before its lookup did is still followed once, for its log.
            was_followed = local.source is not None
            if not local.reached_gpus and not was_followed:
                self._learn(local, jobs)
            if local.source and (key in running or not was_followed):
                sources.append(local.source)
            elif key not in running and not local.is_being_looked_up:
                del self._local[key]
        return [*sources, *self._failed_unseen(jobs)], replaced

    def _learn(self, local: _LocalJob, jobs: JobPoller) -> None:
        """Ask the scheduler about a job once, and give the job a source if it holds GPUs here."""
        job, script = local.job, local.found.script
        if job is None:
            if not local.is_being_looked_up and time.monotonic() >= local.retry_at:
                local.retry_at = time.monotonic() + _RETRY_LOOKUP_S
                local.lookup = asyncio.create_task(self._look_up(local, jobs))
            return
        # Until the script has started, the daemon's child may be a prolog that runs as root.
        is_script = local.owner is not None and local.owner.uid == script.uid
        owner = Owner(script.uid, script.gid, script.groups)
        if is_script and owner.can_impersonate and self._node in job.gpus and job.holds_gpus:
            is_new = (job.started or 0) > self._began
            local.source = JobSource(self._node, job, owner, script, from_the_start=is_new)
            if jobs.queue:
                self._followed.add((job.id, job.started))

    async def _look_up(self, local: _LocalJob, jobs: JobPoller) -> None:
        async with self._lookup_slots:
            try:
                job = await (await jobs.scheduler()).job(local.found.id)
            except SchedulerError:
                return
        if job and job.started:
            local.owner = await self._lane.run(lambda: owner_named(job.user))
            local.job = job

    def _failed_unseen(self, jobs: JobPoller) -> list[JobSource]:
        """Return, once each, the failed jobs of the queue that were not followed here.

        Such a job may have lived between two samples of its node, so that nobody has read its log.
        """
        found: list[JobSource] = []
        if self._search and self._search.done():
            search, self._search = self._search, None
            found = search.result()
        if self._search is None and (queue := jobs.queue) and queue is not self._queue:
            self._queue = queue
            self._followed &= {(job.id, job.started) for job in queue.jobs} | {
                (each.job.id, each.job.started) for each in self._local.values() if each.job
            }
            if failed := list(islice(self._new_failures(queue), _MAX_FAILED_JOBS)):
                self._followed.update((job.id, job.started) for job in failed)
                self._search = asyncio.create_task(self._lane.run(lambda: self._sources(failed)))
        return found

    def _new_failures(self, queue: Queue) -> Iterator[Job]:
        return (
            job
            for job in queue.jobs
            if job.state in _FAILURES
            and job.logs
            and (job.started or 0) > self._began
            and (job.id, job.started) not in self._followed
            and job.holds_gpus
            and any(node == self._node or self._has_collector(node) for node in job.gpus)
        )

    def _sources(self, failed: Iterable[Job]) -> list[JobSource]:
        owners = ((job, owner_named(job.user)) for job in failed)
        return [
            JobSource(self._node, job, owner, from_the_start=True)
            for job, owner in owners
            if owner and owner.can_impersonate
        ]
