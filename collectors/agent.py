"""The collector's main loop. It polls this node and publishes what it finds as events."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

from collectors.common.polling import Poll, poll_forever
from collectors.config import CollectorSettings, SshSettings
from collectors.events import Event, Gpu, GpuEvent, Health, HeartbeatEvent, RunEndedEvent
from collectors.gpus.boot import boot_id
from collectors.gpus.source import GpuSource
from collectors.handler import LatestSample, RequestHandler
from collectors.host.failures import Failures
from collectors.host.lanes import Lane
from collectors.link.base import Publish
from collectors.link.truncate import truncate_jobs_event
from collectors.run_files.containers.crashes import ContainerCrashes
from collectors.run_files.containers.volumes import VOLUMES
from collectors.run_files.followed import FollowedRuns
from collectors.runs.pods import PodRuns
from collectors.runs.tracker import RunTracker
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.membership import own_job
from collectors.schedulers.poller import JobPoller
from collectors.selection.base import NodeScope, Scope
from collectors.ssh.connection import Ssh

log = logging.getLogger(__name__)

# A sample or a file read is overdue after two intervals, but never sooner than this.
_MIN_OVERDUE_S = 5.0
_MAINTAIN_INTERVAL_S = 60.0
_CRASH_INTERVAL_S = 2.0  # the kubelet soon deletes the log of a container that it has restarted
# Kubernetes's queue is sent at most this often, and a long one less often, to bound its cost.
_MIN_QUEUE_GAP_S, _JOBS_SENT_PER_S = 1.0, 500
# The collector's own tasks that can fail, and the source under which a heartbeat reports each.
_SAMPLE, _HEARTBEAT, _JOBS = "Sampling fails", "The heartbeat fails", "Polling for jobs fails"
_CRASHES = "Reading the logs of failed containers fails"
_SOURCES = {_SAMPLE: "sampling", _HEARTBEAT: "heartbeat", _JOBS: "jobs", _CRASHES: "jobs"}


class Agent:
    """One node's collector: it samples the GPUs, follows the runs and polls the scheduler.

    Events go out through `publish`, and the link passes the bot's requests to `answer`. If
    `sole_user` is given and this node has no GPU, the scheduler is asked only for that user's jobs.
    """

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
        self._settings = settings
        self._gpus = gpus
        self._now = now
        self._sole_user = sole_user
        self._driver_known = asyncio.Event()  # set by the first sample
        self._publish = publish
        self._publishing, self._sampling = asyncio.Lock(), asyncio.Lock()
        self._scope = scope or NodeScope(settings, now())
        self._ssh = Ssh(ssh or SshSettings())
        host = settings.scheduler_host
        commands = self._ssh.command_on(host) if host else local_command
        commands = with_site(commands, settings.scheduler_path, settings.scheduler_env)
        self.jobs = JobPoller(settings, commands, now, self._scope.only_job)
        self._in_pods = settings.scheduler == "kubernetes"
        in_jobs = settings.scheduler != "none" and not self._in_pods
        pods = PodRuns(self.jobs) if self._in_pods else None
        self._tracker = RunTracker(settings.node, in_jobs=in_jobs, pods=pods)
        self._process_lane, self._crash_lane = Lane(), Lane()
        self._crashes = ContainerCrashes(settings.node)
        self._runs = FollowedRuns(settings.node, settings.log_patterns, self._send, now)
        self._latest_sample = LatestSample()
        self._driver_health: Health | None = None
        self._sampled_at = now()
        self._boot, self._own_job = boot_id(), own_job()
        self._failures = Failures(f"Collector {settings.node}")
        handler = RequestHandler(
            settings, state_dir, self._runs, self.jobs, self._latest_sample, now
        )
        self.answer = handler.answer
        self._pauses, self._holds = handler.pauses, handler.holds
        self._restarter = handler.restarter

    async def run(self) -> None:
        """Poll until the task is cancelled."""
        async with self._ssh if self._settings.scheduler_host else nullcontext():
            await self._poll_forever()

    async def _poll_forever(self) -> None:
        settings = self._settings
        # Each poll runs by itself, so that a hung driver or scheduler does not stop the heartbeat
        # and make the node look dead.
        polls: dict[Poll, float] = {
            self._try_sample: settings.interval,
            self._try_heartbeat: settings.interval,
            self._restarter.maintain: _MAINTAIN_INTERVAL_S,
        }
        if settings.poll_scheduler and not self._in_pods:
            polls[self._try_poll_jobs] = settings.scheduler_interval or 3 * settings.interval
        extras = [asyncio.create_task(self._sample_after_restarts())]
        if self._in_pods:
            await self.jobs.check_pods()
            polls[self._maintain_pods] = min(settings.interval, _MIN_OVERDUE_S)
            polls[self._try_read_crashes] = min(settings.interval, _CRASH_INTERVAL_S)
        if self._in_pods and settings.poll_scheduler:
            extras.append(asyncio.create_task(self._send_queues()))
        try:
            await poll_forever(polls)
        finally:
            for task in extras:
                task.cancel()
            self._holds.close()
            self._restarter.close()
            self._runs.close()
            await self._gpus.close()
            await self.jobs.close()

    async def _try_sample(self) -> None:
        async with self._sampling:
            with self._failures.attempt(_SAMPLE):
                await self.sample()

    async def _sample_after_restarts(self) -> None:
        """Find a restarted run as soon as it trains, since it may crash before the next poll."""
        while await self._restarter.has_seen_training.wait():
            self._restarter.has_seen_training.clear()
            await self._try_sample()

    async def _maintain_pods(self) -> None:
        VOLUMES.release_unused(self._runs.live.keys())
        await self.jobs.check_pods()

    async def _try_read_crashes(self) -> None:
        assert self.jobs.kubernetes
        with self._failures.attempt(_CRASHES):
            pods = [pod for pod in self.jobs.kubernetes.cluster.pods.items.values() if pod.stops]
            if pods or self._crashes.errors:
                await self._crash_lane.run(lambda: self._crashes.update(pods))

    async def _send_queues(self) -> None:
        """Send the queue at each change, and at intervals. It comes from watches, not the API."""
        assert self.jobs.kubernetes
        changed = self.jobs.kubernetes.cluster.changed
        interval_s = self._settings.scheduler_interval or self._settings.interval
        while True:
            changed.clear()
            await self._try_poll_jobs()
            queue = self.jobs.queue
            size = len(queue.jobs) + len(queue.nodes) if queue else 0
            gap_s = max(_MIN_QUEUE_GAP_S, size / _JOBS_SENT_PER_S)
            await asyncio.sleep(gap_s)
            with suppress(TimeoutError):
                async with asyncio.timeout(interval_s - gap_s):
                    await changed.wait()

    async def _try_poll_jobs(self) -> None:
        with self._failures.attempt(_JOBS):
            await self.poll_jobs()

    async def _try_heartbeat(self) -> None:
        """Send a heartbeat or, if that fails, a bare one that says so."""
        with self._failures.attempt(_HEARTBEAT):
            await self.heartbeat()
            return
        with suppress(Exception):  # if nothing can be sent, the bot reports the node as down
            event = HeartbeatEvent(
                time=self._now(),
                node=self._settings.node,
                interval_s=self._settings.interval,
                sources=self._node_sources(),
            )
            await self._send([event])

    def _node_sources(self) -> dict[str, Health]:
        """Return the health of the driver and the scheduler, and of any poll that keeps failing."""
        failing = self._failures.lasting
        sources = {"gpus": self._driver_health, "scheduler": self.jobs.health}
        sources |= {_SOURCES[task]: _blind(cause) for task, cause in failing.items()}
        # A failed sample publishes no GPUs. Saying so makes `gpu_fault` raise an alert.
        if _SAMPLE in failing and (not self._driver_health or self._driver_health.state == "ok"):
            sources["gpus"] = _blind(f"the collector's sampling fails ({failing[_SAMPLE]})")
        return {name: health for name, health in sources.items() if health}

    async def heartbeat(self) -> None:
        """Publish the node's live runs and the health of its sources. Also end lapsed pauses."""
        self._pauses.resume_lapsed()
        overdue_s = max(_MIN_OVERDUE_S, 2 * self._settings.interval)
        # While a sample hangs in the driver or in /proc, no run's files are read either.
        blocked = self._now() - self._sampled_at > overdue_s
        live = self._runs.live
        sources = self._node_sources()
        for key, run in live.items():
            if cause := run.failure_cause:
                sources[f"run:{key}"] = _blind(cause)
        event = HeartbeatEvent(
            time=self._now(),
            node=self._settings.node,
            interval_s=self._settings.interval,
            runs=list(live) if self._latest_sample.knows_all_runs else None,
            unreadable=[
                key
                for key, run in live.items()
                if blocked or run.lane.busy_s > overdue_s or run.progress_unread
            ],
            sources=sources,
            container_errors=self._crashes.errors,
        )
        await self._send([event])

    async def poll_jobs(self) -> None:
        """Ask the scheduler for its queue, and publish the answer."""
        if self._sole_user:
            await self._driver_known.wait()  # whose jobs to ask for depends on there being a GPU
        no_gpus = self._driver_health is not None and self._driver_health.state == "absent"
        events = await self.jobs.poll(self._sole_user if no_gpus else None)
        await self._send(map(truncate_jobs_event, events))

    async def sample(self) -> None:
        """Sample the GPUs and processes, publish the result, and start reading each run's files."""
        sample = await self._gpus.sample()
        self._update_driver_health(sample.health)
        self._driver_known.set()
        now = self._now()
        # The reads start together with the process scan, so that one thread wakes once for both.
        self._runs.start_reads()
        snapshot = await self._process_lane.run(lambda: self._tracker.update(sample.gpus, now))
        no_gpus = sample.health.state == "absent"
        selection = await self._scope.select(snapshot, self.jobs, self._runs, no_gpus=no_gpus)
        replaced = self._drop_replaced(selection.replaced, now)
        events: list[Event] = [*self._runs.update(selection.subjects), *replaced]
        events += selection.activity
        if selection.gpus is not None:
            events.append(
                GpuEvent(
                    time=now,
                    node=self._settings.node,
                    gpus=selection.gpus,
                    boot=self._boot,
                    inside_job=self._own_job,
                )
            )
        self._latest_sample.on_gpus = _pids_on_gpus(snapshot.gpus)
        if selection.complete and (no_gpus or self._latest_sample.on_gpus is not None):
            self._latest_sample.knows_all_runs = True
        await self._send(events)
        self._runs.start_reads(only_new=True)
        self._restarter.note_sample()
        self._sampled_at = self._now()

    def _drop_replaced(self, run_ids: Iterable[str], now: float) -> list[RunEndedEvent]:
        """Stop following jobs whose trainings have taken over, and return events that say so.

        The job's log goes on, so it is not judged as an ended run's would be. The events must
        follow the trainings' descriptions, after which the bot ignores them. A bot from before
        `RunEvent.before_gpus` applies them, and `cancelled` is the outcome that it never announces.
        """
        events = []
        for key in run_ids:
            if (followed := self._runs.live.get(key)) and not followed.ended:
                self._runs.live.pop(key).abandon()
                node = self._settings.node
                events.append(RunEndedEvent(time=now, node=node, run=key, outcome="cancelled"))
        return events

    def _update_driver_health(self, health: Health) -> None:
        """Record the driver's health, and log it if its state has changed."""
        before, self._driver_health = self._driver_health, health
        if health.state == (before.state if before else "ok"):
            return
        if health.state == "ok":
            log.info("The GPUs can be read now.")
        elif health.state == "absent":
            log.warning(
                "No NVIDIA GPU or driver here (%s). Continuing without GPUs.", health.detail
            )
        else:
            log.warning("The GPUs cannot be read: %s. Trying again.", health.detail)

    async def _send(self, events: Iterable[Event]) -> None:
        # The link numbers the events, and must pass them on in that order.
        async with self._publishing:
            for event in events:
                await self._publish(VOLUMES.shown_event(event) if self._in_pods else event)


def _blind(cause: str) -> Health:
    return Health(state="blind", detail=cause)


def _pids_on_gpus(gpus: list[Gpu] | None) -> set[int] | None:
    """Return the pids of all processes on the GPUs, or None if the driver did not list them all."""
    if gpus is None or any(gpu.processes is None or gpu.processes_partial for gpu in gpus):
        return None
    return {process.pid for gpu in gpus for process in gpu.processes or ()}
