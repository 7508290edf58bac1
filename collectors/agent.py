"""The collector: it polls this node, publishes what it sees, and answers the bot's requests."""

import asyncio
import hashlib
import logging
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from apscheduler.schedulers.asyncio import AsyncIOScheduler

from collectors.config import CollectorSettings
from collectors.events import Event, GpuEvent, Health, HeartbeatEvent, RunEndedEvent, RunEvent
from collectors.gpus.source import GpuSource
from collectors.host.files import printable
from collectors.host.lanes import Lane
from collectors.link.base import Publish
from collectors.requests import Answer, End, Prepare, Request, Signal
from collectors.runs.local import LocalRun
from collectors.runs.locate import FileId
from collectors.runs.tracker import RunTracker
from collectors.runs.watcher import RunWatcher, View
from collectors.stop import RefusedError, Stopper

log = logging.getLogger(__name__)

_RESEND_RUN_S = 60.0
_LAST_READ_S = 30.0
_LEAST_OVERDUE_S = 5.0


@dataclass
class _Followed:
    run: LocalRun
    watcher: RunWatcher
    lane: Lane
    reading: asyncio.Task[None] | None = None
    described: RunEvent | None = None
    ended: bool = False

    @property
    def view(self) -> View:
        if self.run.owner.within_reach:
            return self.watcher.view
        return View(blind_spots=("Its files are another user's: run gpuward as root to see them.",))


class Agent:
    def __init__(
        self,
        settings: CollectorSettings,
        state_dir: Path,
        gpus: GpuSource,
        publish: Publish,
        now: Callable[[], float],
    ) -> None:
        self._settings, self._gpus, self._now = settings, gpus, now
        self._publish, self._publishing = publish, asyncio.Lock()
        self._stream, self._sequence = uuid.uuid4().hex, count()
        self._tracker = RunTracker(settings.node, in_jobs=settings.scheduler != "none")
        self._process_lane = Lane()
        self._stopper = Stopper(state_dir / "cancels")
        self._followed: dict[str, _Followed] = {}
        self._driver: Health | None = None
        self._on_gpus: set[int] | None = None
        self._knows_all_runs = False
        self._sampled_at = now()

    async def run(self) -> None:
        scheduler = AsyncIOScheduler(timezone=UTC)
        # Two jobs, so that a hung driver does not make the node look dead.
        for job in (self.sample, self.heartbeat):
            scheduler.add_job(
                job,
                "interval",
                seconds=self._settings.interval,
                next_run_time=datetime.now(UTC),
                misfire_grace_time=None,  # the default drops a poll after a 1 s pause
                coalesce=True,
            )
        scheduler.start()
        try:
            await asyncio.Future()
        finally:
            scheduler.shutdown(wait=False)
            for followed in self._followed.values():
                if followed.reading:
                    followed.reading.cancel()
            await self._gpus.close()

    async def heartbeat(self) -> None:
        overdue_s = max(_LEAST_OVERDUE_S, 2 * self._settings.interval)
        # While a sample hangs in the driver or in /proc, no run's files are read either.
        blocked = self._now() - self._sampled_at > overdue_s
        event = HeartbeatEvent(
            time=self._now(),
            node=self._settings.node,
            interval_s=self._settings.interval,
            runs=list(self._followed) if self._knows_all_runs else None,
            unreadable=[
                key
                for key, each in self._followed.items()
                if blocked or each.lane.busy_s > overdue_s
            ],
            sources={"gpus": self._driver} if self._driver else {},
        )
        await self._send([event])

    async def sample(self) -> None:
        sample = await self._gpus.sample()
        self._note_driver(sample.health)
        now = self._now()
        census = await self._process_lane.run(lambda: self._tracker.count(sample.gpus, now))
        for key, run in census.runs.items():
            if key not in self._followed:
                watcher = RunWatcher(self._settings.node)
                self._followed[key] = _Followed(run, watcher, Lane(run.owner))
            self._followed[key].run = run
        live = [self._followed[key] for key in census.runs]
        events: list[Event] = [event for each in live for event in self._describe(each)]
        events += census.activity
        self._on_gpus = None
        if census.gpus is not None:
            events.append(GpuEvent(time=now, node=self._settings.node, gpus=census.gpus))
            if all(gpu.processes is not None and not gpu.processes_partial for gpu in census.gpus):
                self._on_gpus = {each.pid for gpu in census.gpus for each in gpu.processes or ()}
                self._knows_all_runs = True
        await self._send(events)
        self._start_reads(census.runs.keys())
        self._sampled_at = self._now()

    def _start_reads(self, live: Iterable[str]) -> None:
        """Each run is read by itself, so that one blocked file system delays no other run."""
        alive = set(live)
        writers = Counter(log for key in alive for log in self._followed[key].view.logs)
        contested = {log for log, runs in writers.items() if runs > 1}
        for key, followed in self._followed.items():
            if key not in alive and not followed.ended:
                followed.ended = True
                followed.reading = asyncio.create_task(self._finish(followed))
            elif followed.run.owner.within_reach and (
                not followed.reading or followed.reading.done()
            ):
                followed.reading = asyncio.create_task(self._read(followed, contested))

    async def _read(self, followed: _Followed, contested: set[FileId]) -> None:
        run, watcher = followed.run, followed.watcher
        try:
            events = await followed.lane.run(lambda: watcher.poll(run, self._now(), contested))
        except Exception:
            log.exception("Could not read the files of run %s.", run.id)
        else:
            await self._send([*self._describe(followed), *events])

    async def _finish(self, followed: _Followed) -> None:
        run, watcher = followed.run, followed.watcher
        events: list[Event] = []
        if run.owner.within_reach:
            with suppress(Exception):  # whatever its files do, the run has ended
                async with asyncio.timeout(_LAST_READ_S):
                    events = await followed.lane.run(lambda: watcher.finish(run, self._now()))
        node = self._settings.node
        await self._send(events or [RunEndedEvent(time=self._now(), node=node, run=run.id)])
        del self._followed[run.id]

    def _describe(self, followed: _Followed) -> list[RunEvent]:
        """The run's description, if it has changed or may have been lost."""
        run, view, before = followed.run, followed.view, followed.described
        event = RunEvent(
            time=self._now(),
            node=self._settings.node,
            run=run.id,
            user=run.user,
            name=run.name,
            command=run.command,
            started=run.started,
            interactive=run.interactive,
            pids=[process.pid for process in run.processes],
            job=run.job and run.job.job,
            group=run.group,
            logs=list(view.logs.values()),
            output_dirs=[printable(folder) for folder in view.output_dirs],
            blind_spots=list(view.blind_spots),
            on_sigterm=run.on_sigterm,
            tuning=run.tuning,
        )
        recent = before and event.time - before.time < _RESEND_RUN_S
        if before and recent and event.model_copy(update={"time": before.time}) == before:
            return []
        followed.described = event
        return [event]

    def _note_driver(self, health: Health) -> None:
        before, self._driver = self._driver, health
        if health.state == (before.state if before else "ok"):
            return
        if health.state == "ok":
            log.info("The GPUs can be read now.")
        elif health.state == "absent":
            log.warning("No NVIDIA GPU or driver here (%s). Carrying on without.", health.detail)
        else:
            log.warning("The GPUs cannot be read: %s. Trying again.", health.detail)

    async def _send(self, events: Iterable[Event]) -> None:
        async with self._publishing:  # numbers must arrive in order
            for event in events:
                stamp = {"stream": self._stream, "seq": next(self._sequence)}
                await self._publish(event.model_copy(update=stamp))

    async def answer(self, request: Request) -> Answer:
        try:
            if not self._settings.allow_cancel:
                raise RefusedError(f"{self._settings.node} is set to refuse cancels")
            if self._now() > request.expires:
                return Answer(id=request.id, failure="the request came too late")
            return await self._cancel_step(request)
        except RefusedError as refusal:
            return Answer(id=request.id, refusal=str(refusal))
        except OSError as error:
            return Answer(id=request.id, failure=str(error))

    async def _cancel_step(self, request: Request) -> Answer:
        # One cancel may cover several parts on this node.
        key = f"{request.cancel}-{hashlib.sha256(request.run.encode()).hexdigest()[:12]}"
        if isinstance(request, Prepare):
            followed = self._followed.get(request.run)
            if followed is None and not self._knows_all_runs:
                return Answer(id=request.id, failure="its node has not listed its runs yet")
            await self._stopper.prepare(
                key,
                followed.run if followed else None,
                followed.view.output_dirs if followed else (),
                for_sigterm=request.for_sigterm,
            )
        elif isinstance(request, Signal):
            await self._stopper.signal(key)
        else:
            if isinstance(request, End):
                await self._stopper.end(key)
            return Answer(id=request.id, status=await self._stopper.status(key, self._on_gpus))
        return Answer(id=request.id)
