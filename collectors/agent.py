"""The collector: it polls this node and publishes what it sees."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path

from collectors.answers import Answerer, Sight
from collectors.config import CollectorSettings, SshSettings
from collectors.events import Event, Gpu, GpuEvent, Health, HeartbeatEvent
from collectors.fitting import fitted
from collectors.gpus.source import GpuSource
from collectors.host.lanes import Lane
from collectors.jobs import JobWatch
from collectors.link.base import Publish
from collectors.polling import Poll, poll_for_ever
from collectors.runs.followed import FollowedRuns
from collectors.runs.tracker import RunTracker
from collectors.schedulers.commands import local_command, with_site
from collectors.scope import Scope, WholeNode
from collectors.ssh.connection import Ssh

log = logging.getLogger(__name__)

_LEAST_OVERDUE_S = 5.0


class Agent:
    def __init__(
        self,
        settings: CollectorSettings,
        state_dir: Path,
        gpus: GpuSource,
        publish: Publish,
        now: Callable[[], float],
        *,
        scope: Scope | None = None,
        ssh: SshSettings | None = None,
        sole_user: str | None = None,
    ) -> None:
        """With `sole_user` and no GPU here, the scheduler is asked only for that user's jobs."""
        self._sole_user, self._driver_known = sole_user, asyncio.Event()
        self._settings, self._gpus, self._now = settings, gpus, now
        self._publish, self._publishing = publish, asyncio.Lock()
        self._scope = scope or WholeNode(settings, now())
        self._ssh, host = Ssh(ssh or SshSettings()), settings.scheduler_host
        commands = self._ssh.command_on(host) if host else local_command
        commands = with_site(commands, settings.scheduler_path, settings.scheduler_env)
        self.jobs = JobWatch(settings, commands, now, self._scope.only_job)
        self._tracker = RunTracker(settings.node, in_jobs=settings.scheduler != "none")
        self._process_lane = Lane()
        self._runs = FollowedRuns(settings.node, settings.log_patterns, self._send, now)
        self._sight = Sight()
        self._driver: Health | None = None
        self._sampled_at = now()
        answerer = Answerer(settings, state_dir, self._runs, self.jobs, self._sight, now)
        self.answer, self._pauses = answerer.answer, answerer.pauses

    async def run(self) -> None:
        async with self._ssh if self._settings.scheduler_host else nullcontext():
            await self._poll_for_ever()

    async def _poll_for_ever(self) -> None:
        settings = self._settings
        # Separate jobs, so that a hung driver or controller does not make the node look dead.
        polls: dict[Poll, float] = {
            self.sample: settings.interval,
            self.heartbeat: settings.interval,
        }
        if settings.poll_scheduler:
            polls[self.poll_jobs] = settings.scheduler_interval or 3 * settings.interval
        try:
            await poll_for_ever(polls)
        finally:
            self._runs.close()
            await self._gpus.close()

    async def heartbeat(self) -> None:
        self._pauses.resume_lapsed()
        overdue_s = max(_LEAST_OVERDUE_S, 2 * self._settings.interval)
        # While a sample hangs in the driver or in /proc, no run's files are read either.
        blocked = self._now() - self._sampled_at > overdue_s
        live, sources = self._runs.live, {"gpus": self._driver, "scheduler": self.jobs.health}
        event = HeartbeatEvent(
            time=self._now(),
            node=self._settings.node,
            interval_s=self._settings.interval,
            runs=list(live) if self._sight.knows_all_runs else None,
            unreadable=[key for key in live if blocked or live[key].lane.busy_s > overdue_s],
            sources={name: health for name, health in sources.items() if health},
        )
        await self._send([event])

    async def poll_jobs(self) -> None:
        if self._sole_user:
            await self._driver_known.wait()
        no_gpus = self._driver is not None and self._driver.state == "absent"
        await self._send(map(fitted, await self.jobs.poll(self._sole_user if no_gpus else None)))

    async def sample(self) -> None:
        sample = await self._gpus.sample()
        self._note_driver(sample.health)
        self._driver_known.set()
        now = self._now()
        self._runs.start_reads()  # with the census, so that one thread wakes once for both
        census = await self._process_lane.run(lambda: self._tracker.count(sample.gpus, now))
        no_gpus = sample.health.state == "absent"
        chosen = await self._scope.select(census, self.jobs, self._runs, no_gpus=no_gpus)
        events: list[Event] = [*self._runs.update(chosen.subjects), *chosen.activity]
        if chosen.gpus is not None:
            events.append(GpuEvent(time=now, node=self._settings.node, gpus=chosen.gpus))
        self._sight.on_gpus = _every_pid(census.gpus)
        self._sight.knows_all_runs |= chosen.complete and (
            no_gpus or self._sight.on_gpus is not None
        )
        await self._send(events)
        self._runs.start_reads(only_new=True)
        self._sampled_at = self._now()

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
        async with self._publishing:  # the link numbers them, and must pass them on in order
            for event in events:
                await self._publish(event)


def _every_pid(gpus: list[Gpu] | None) -> set[int] | None:
    if gpus is None or any(gpu.processes is None or gpu.processes_partial for gpu in gpus):
        return None
    return {process.pid for gpu in gpus for process in gpu.processes or ()}
