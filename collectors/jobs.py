"""This collector's dealings with the scheduler.

One collector in a cluster polls it. The others ask once about each new job, so that the load on
the controller does not grow with nodes times polls.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from collectors.config import CollectorSettings
from collectors.events import Health, Job, JobsEvent
from collectors.requests import Answer, EndJob
from collectors.schedulers.base import Queue, RunCommand, Scheduler, SchedulerError
from collectors.schedulers.find import find_scheduler

log = logging.getLogger(__name__)

_KEPT_JOBS = 500
_ASK_AGAIN_S = 300.0


class JobWatch:
    def __init__(
        self,
        settings: CollectorSettings,
        run: RunCommand,
        now: Callable[[], float],
        only_job: str | None = None,
    ) -> None:
        self.health: Health | None = None
        self.queue: Queue | None = None  # the latest answer, however old
        self.has_none = False  # there is no scheduler here
        self._settings, self._run, self._now, self._only_job = settings, run, now, only_job
        self._scheduler: Scheduler | None = None
        self._ended: deque[tuple[str, float | None]] = deque(maxlen=_KEPT_JOBS)
        self._finding = asyncio.Lock()
        self._asked: dict[tuple[str, float], tuple[float, asyncio.Task[Job | None]]] = {}

    async def scheduler(self) -> Scheduler:
        """Raises `SchedulerError` if there is none."""
        async with self._finding:
            if self._scheduler is None and not self.has_none:
                kind, resource = self._settings.scheduler, self._settings.gpu_resource
                self._scheduler = await find_scheduler(kind, self._run, resource)
                self.has_none = self._scheduler is None
        if self._scheduler is None:
            raise SchedulerError("no scheduler was found")
        return self._scheduler

    async def poll(self, only_user: str | None = None) -> list[JobsEvent]:
        asked_at = self._now()  # the answer is at least this new
        try:
            queue = await self._ask_for_queue(await self.scheduler(), only_user)
        except SchedulerError as error:
            if not self.has_none:
                self._note(Health(state="blind", detail=str(error)))
            return []
        self.queue = queue
        self._note(Health(state="ok"))
        event = JobsEvent(
            time=asked_at,
            node=self._settings.node,
            jobs=queue.jobs,
            nodes=queue.nodes,
            only_mine=queue.only_mine,
        )
        return [event]

    async def _ask_for_queue(self, scheduler: Scheduler, only_user: str | None) -> Queue:
        if self._only_job is None:
            return await scheduler.queue(only_user)
        job = await scheduler.job(self._only_job)
        last = self.queue.jobs[0] if self.queue and self.queue.jobs else None
        if last and job is None:
            job = last if last.is_over else last.model_copy(update={"state": "ended"})
        elif last and job and job.is_over and job.started is None:
            # Grid Engine's accounting gives little but the state, and a run goes by its start.
            job = last.model_copy(update={"state": job.state, "ends_by": None})
        return Queue([job] if job else [], {}, only_mine=True)

    async def end(self, request: EndJob) -> Answer:
        """Asked again until the job is over; the scheduler is told only once."""
        try:
            scheduler = await self.scheduler()
            job = await scheduler.job(request.job)
            if job is None or job.is_over:
                return Answer(id=request.id, job_over=True)
            life = (job.id, job.started)
            if life not in self._ended:
                if refusal := self._has_changed(job, request):
                    return Answer(id=request.id, refusal=refusal)
                await scheduler.end(job.id, request.user, abruptly=request.abruptly)
                self._ended.append(life)
            return Answer(id=request.id, job_over=False)
        except SchedulerError as error:
            if self.has_none:
                return Answer(id=request.id, refusal=str(error))
            return Answer(id=request.id, failure=str(error))

    def _has_changed(self, job: Job, request: EndJob) -> str | None:
        if job.user != request.user:
            return f"it is {job.user}'s"
        if request.pending:
            return None if job.state == "pending" else "it has started since"
        restarted = (job.started or 0) > self._now() - request.asked_s_ago + 1
        return "it has been requeued since" if job.state == "pending" or restarted else None

    def logs_of(self, job_id: str, started: float) -> list[str]:
        """Where a local run's job writes, as far as is known yet. It never waits."""
        if self.queue is not None:
            known = (job for job in self.queue.jobs if job_id in (job.id, *job.aliases))
            return next((job.logs for job in known), [])
        asked_at, asking = self._asked.get((job_id, started), (0.0, None))
        job = asking.result() if asking and asking.done() and not asking.cancelled() else None
        if asking is None or (asking.done() and not job and self._now() - asked_at > _ASK_AGAIN_S):
            self._asked[job_id, started] = (self._now(), asyncio.create_task(self._ask(job_id)))
            if len(self._asked) > _KEPT_JOBS:
                del self._asked[next(iter(self._asked))]
        return job.logs if job else []

    async def _ask(self, job_id: str) -> Job | None:
        with suppress(SchedulerError):
            return await (await self.scheduler()).job(job_id)
        return None

    def _note(self, health: Health) -> None:
        before, self.health = self.health, health
        if health.state != "ok" and (before is None or before.state == "ok"):
            log.warning(
                "The scheduler does not answer (%s). Its jobs count as unknown.", health.detail
            )
        elif health.state == "ok" and before and before.state != "ok":
            log.info("The scheduler is answering again.")
