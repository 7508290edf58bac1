"""Polls the scheduler for a collector, and carries out the bot's requests about jobs and nodes.

Only one collector in a cluster polls the queue. The others query each new job once, so the load on
the controller does not grow with the number of nodes times the number of polls.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from collectors.config import CollectorSettings
from collectors.events import Health, Job, JobsEvent
from collectors.host.files import printable
from collectors.requests import Answer, DrainNode, EndJob, RefusedError, Requeue, RequeueJob
from collectors.schedulers.base import (
    NO_SCHEDULER,
    Drainer,
    Queue,
    Requeuer,
    RunCommand,
    Scheduler,
    SchedulerError,
)
from collectors.schedulers.find import find_scheduler
from collectors.schedulers.kubernetes.scheduler import Kubernetes

log = logging.getLogger(__name__)

_MAX_CACHED_JOBS = 500
_RETRY_LOOKUP_S = 300.0  # the wait before a failed lookup of one job is repeated


class JobPoller:
    """A collector's access to the scheduler: it polls the queue, looks up jobs and acts on them.

    With `only_job`, the queue holds that job alone.
    """

    def __init__(
        self,
        settings: CollectorSettings,
        run: RunCommand,
        now: Callable[[], float],
        only_job: str | None = None,
    ) -> None:
        self.health: Health | None = None
        self.queue: Queue | None = None  # from the last successful poll, however old
        self.no_scheduler = False  # true once detection has found no scheduler
        self._settings, self._run, self._now, self._only_job = settings, run, now, only_job
        self._scheduler: Scheduler | None = None
        self.kubernetes: Kubernetes | None = None  # set if that is the scheduler, once it is used
        # The id and start time of each job cancelled here. A requeued job keeps its id.
        self._cancelled: deque[tuple[str, float | None]] = deque(maxlen=_MAX_CACHED_JOBS)
        self._requeuing: set[str] = set()  # the jobs for which a `hold` or `release` is under way
        self._detection_lock = asyncio.Lock()
        # For each job id and run start time: when the lookup began, and its task.
        self._lookups: dict[tuple[str, float], tuple[float, asyncio.Task[Job | None]]] = {}

    async def scheduler(self) -> Scheduler:
        """Return the client, detecting it on first use. Raises `SchedulerError` without one."""
        kind, resource = self._settings.scheduler, self._settings.gpu_resource
        async with self._detection_lock:
            if kind == "kubernetes":
                self._scheduler = self.kubernetes = self.kubernetes or Kubernetes(self._settings)
            elif self._scheduler is None and not self.no_scheduler:
                self._scheduler = await find_scheduler(kind, self._run, resource)
                self.no_scheduler = self._scheduler is None
        if self._scheduler is None:
            raise SchedulerError(NO_SCHEDULER)
        return self._scheduler

    async def poll(self, only_user: str | None = None) -> list[JobsEvent]:
        """Fetch the queue. Return one event for it, or no event if the scheduler fails."""
        asked_at = self._now()  # taken first, so the queue is never older than its timestamp
        try:
            queue = await self._fetch_queue(await self.scheduler(), only_user)
        except (SchedulerError, RefusedError) as error:
            if not self.no_scheduler:
                self._set_health(Health(state="blind", detail=str(error)))
            return []
        self.queue = queue
        self._set_health(Health(state="ok"))
        event = JobsEvent(
            time=asked_at,
            node=self._settings.node,
            jobs=[_with_printable_paths(job) for job in queue.jobs],
            nodes=queue.nodes,
            only_mine=queue.only_mine,
            closed_nodes=queue.closed_nodes,
        )
        return [event]

    async def check_pods(self) -> None:
        """On Kubernetes: start watching pods if that is due, and note whether the watch works."""
        await self.scheduler()
        if self.kubernetes and not self._settings.poll_scheduler:
            watch = self.kubernetes.cluster.pods
            if watch.error:
                self._set_health(Health(state="blind", detail=str(watch.error)))
            elif watch.has_listed:
                self._set_health(Health(state="ok"))

    async def close(self) -> None:
        if self.kubernetes:
            await self.kubernetes.aclose()

    async def _fetch_queue(self, scheduler: Scheduler, only_user: str | None) -> Queue:
        if self._only_job is None:
            return await scheduler.queue(only_user)
        job = await scheduler.job(self._only_job)
        last = self.queue.jobs[0] if self.queue and self.queue.jobs else None
        if last and job is None:
            job = last if last.is_over else last.model_copy(update={"state": "ended"})
        elif last and job and job.is_over and job.started is None:
            # Grid Engine's accounting record gives little more than the final state. Keep the
            # other fields from the last poll, because the start time identifies the run.
            job = last.model_copy(update={"state": job.state, "ends_by": None})
        return Queue([job] if job else [], {}, only_mine=True)

    async def end(self, request: EndJob) -> Answer:
        """Handle a request to cancel a job, and answer whether the job is over.

        The bot repeats the request until the job is over. The scheduler gets only one cancel.
        """
        try:
            scheduler = await self.scheduler()
            if self.kubernetes:
                is_over, note = await self.kubernetes.end_workload(request, self._now())
                return Answer(id=request.id, job_over=is_over, note=note)
            job = await scheduler.job(request.job)
            if job is None or job.is_over:
                return Answer(id=request.id, job_over=True)
            attempt = (job.id, job.started)
            if attempt not in self._cancelled:
                if refusal := self._refusal_reason(job, request):
                    return Answer(id=request.id, refusal=refusal)
                await scheduler.end(job.id, request.user, abruptly=request.abruptly)
                self._cancelled.append(attempt)
            return Answer(id=request.id, job_over=False)
        except (SchedulerError, RefusedError) as error:
            return self._error_answer(request.id, error)

    async def requeue(self, request: RequeueJob) -> Answer:
        """Handle one step of running a job again, and answer how far the step has got."""
        try:
            scheduler = await self.scheduler()
            if not isinstance(scheduler, Requeuer):
                raise RefusedError(
                    f"gpuward's client for {scheduler.name} cannot requeue jobs. "
                    "Cancel the job, and submit it again"
                )
            if request.step == "check":
                return Answer(id=request.id, requeue=await scheduler.requeue(request, self._now()))
            if request.job in self._requeuing:  # a repeat has overtaken a slow scheduler
                return Answer(id=request.id, requeue=Requeue(attempt=request.attempt))
            self._requeuing.add(request.job)
            try:
                progress = await scheduler.requeue(request, self._now())
            finally:
                self._requeuing.discard(request.job)
        except (SchedulerError, RefusedError) as error:
            return self._error_answer(request.id, error)
        if progress.done and request.step == "release":
            self._correct_logs(request.job, progress.logs)
        return Answer(id=request.id, requeue=_printable(progress))

    def _correct_logs(self, job_id: str, logs: list[str]) -> None:
        """Keep `logs_of` from giving a new attempt the old one's logs until the next poll."""
        if self.queue:
            jobs = [
                job.model_copy(update={"logs": logs}) if job_id in (job.id, *job.aliases) else job
                for job in self.queue.jobs
            ]
            self.queue = replace(self.queue, jobs=jobs)

    async def drain(self, request: DrainNode) -> Answer:
        """Handle a request to drain a node or to undo that, and answer what the scheduler did."""
        try:
            scheduler = await self.scheduler()
            if not isinstance(scheduler, Drainer):
                raise RefusedError(
                    f"gpuward's client for {scheduler.name} cannot drain nodes. "
                    "Use the scheduler's own command"
                )
            note = await scheduler.drain(request.run, request.reason)
        except (SchedulerError, RefusedError) as error:
            return self._error_answer(request.id, error)
        return Answer(id=request.id, note=printable(note))

    def _error_answer(self, request_id: str, error: SchedulerError | RefusedError) -> Answer:
        if self.no_scheduler or isinstance(error, RefusedError):
            return Answer(id=request_id, refusal=printable(str(error)))
        return Answer(id=request_id, failure=str(error))

    def _refusal_reason(self, job: Job, request: EndJob) -> str | None:
        """Return how the job has changed since it was shown to the user, or None."""
        if job.user != request.user:
            return f"it belongs to {job.user}"
        if request.pending:
            return None if job.state == "pending" else "it has started since"
        # The extra second allows for start times that are given in whole seconds.
        restarted = (job.started or 0) > self._now() - request.asked_s_ago + 1
        return "it has been requeued since" if job.state == "pending" or restarted else None

    def logs_of(self, job_id: str, started: float) -> list[str]:
        """Return the log paths of a local run's job, as far as they are known yet.

        This never waits. If the queue is not polled here, it starts a lookup in the background, and
        a later call returns the result.
        """
        if self.kubernetes:
            return []  # a container's log is found through its processes
        if self.queue is not None:
            known = (job for job in self.queue.jobs if job_id in (job.id, *job.aliases))
            return next((job.logs for job in known), [])
        asked_at, lookup = self._lookups.get((job_id, started), (0.0, None))
        job = None
        if lookup and lookup.done() and not lookup.cancelled():
            job = lookup.result()
        failed = lookup is not None and lookup.done() and job is None
        if lookup is None or (failed and self._now() - asked_at > _RETRY_LOOKUP_S):
            self._lookups[job_id, started] = (
                self._now(),
                asyncio.create_task(self._look_up(job_id)),
            )
            if len(self._lookups) > _MAX_CACHED_JOBS:
                del self._lookups[next(iter(self._lookups))]
        return job.logs if job else []

    async def _look_up(self, job_id: str) -> Job | None:
        with suppress(SchedulerError):
            return await (await self.scheduler()).job(job_id)
        return None

    def _set_health(self, health: Health) -> None:
        """Store the scheduler's health, and log the start and the end of an outage."""
        before, self.health = self.health, health
        if health.state != "ok" and (before is None or before.state == "ok"):
            log.warning(
                "The scheduler does not answer (%s). Its jobs count as unknown.", health.detail
            )
        elif health.state == "ok" and before and before.state != "ok":
            log.info("The scheduler is answering again.")


def _printable(progress: Requeue) -> Requeue:
    """Return it as an answer can carry it. Its paths may hold bytes that are not UTF-8."""
    logs, notes = [*map(printable, progress.logs)], [*map(printable, progress.notes)]
    return progress.model_copy(update={"logs": logs, "notes": notes})


def _with_printable_paths(job: Job) -> Job:
    """Return the job as an event can carry it. Its own paths may hold bytes that are not UTF-8."""
    if all(map(str.isascii, job.logs)) and (job.workdir or "").isascii():
        return job
    workdir = job.workdir and printable(job.workdir)
    return job.model_copy(update={"logs": [*map(printable, job.logs)], "workdir": workdir})
