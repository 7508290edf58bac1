"""Polls hosts through ssh, and publishes the events that a collector on each host would."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import count

from collectors.common.clock import Clock
from collectors.events import Event, GpuEvent, Health, HeartbeatEvent, RunEndedEvent, RunEvent
from collectors.ssh.connection import Ssh
from collectors.ssh.hosts import node_name
from collectors.ssh.probe import HostSample, probe
from collectors.ssh.tracker import HostTracker

log = logging.getLogger(__name__)

Publish = Callable[[Event], Awaitable[None]]

_RESEND_RUN_S = 60.0  # an unchanged run is published again this often, since events can be lost


class SshWatch:
    """Polls a list of ssh hosts, each independently of the others."""

    def __init__(
        self, ssh: Ssh, hosts: Sequence[str], interval_s: float, publish: Publish, now: Clock
    ) -> None:
        self._hosts = [_HostPoller(ssh, host, interval_s, publish, now) for host in hosts]
        self.nodes = [host.node for host in self._hosts]

    async def run(self) -> None:
        """Poll every host until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for host in self._hosts:
                tasks.create_task(host.run())
            await asyncio.Future()  # keeps running even with no hosts


class _HostPoller:
    """The polling loop of one host. It takes one sample at a time, and delays no other host."""

    def __init__(self, ssh: Ssh, host: str, interval_s: float, publish: Publish, now: Clock):
        self.node = node_name(host)
        self._ssh, self._host, self._interval_s = ssh, host, interval_s
        self._publish, self._now = publish, now
        self._stream, self._sequence = uuid.uuid4().hex, count()
        self._tracker = HostTracker(self.node)
        self._published_runs: dict[str, RunEvent] = {}
        self._driver_state = "ok"
        self._failing = False

    async def run(self) -> None:
        while True:
            started = time.monotonic()
            try:
                await self._poll(started)
            except Exception as error:
                if not self._failing:
                    message = "%s cannot be read over ssh: %s. Trying again."
                    unexpected = not isinstance(error, OSError)
                    log.warning(message, self._host, str(error).rstrip("."), exc_info=unexpected)
                self._failing = True
            await asyncio.sleep(max(0, self._interval_s - (time.monotonic() - started)))

    async def _poll(self, started: float) -> None:
        reading = await probe(self._ssh, self._host, self._tracker.followed)
        # The bot does not count a gap of several intervals as watched time, so a slow host
        # reports the time that its sample really took as its interval.
        interval_s = max(self._interval_s, round(time.monotonic() - started))
        for event in self._events(reading, interval_s):
            stamp = {"stream": self._stream, "seq": next(self._sequence)}
            await self._publish(event.model_copy(update=stamp))
        if self._failing:
            log.info("%s can be read over ssh again.", self._host)
        self._failing = False
        self._log_driver_change(reading.health)

    def _events(self, reading: HostSample, interval_s: float) -> Iterator[Event]:
        now = self._now()
        snapshot = self._tracker.update(reading, now)
        for key in self._published_runs.keys() - snapshot.runs.keys():
            del self._published_runs[key]
            yield RunEndedEvent(time=now, node=self.node, run=key)
        for key, event in snapshot.runs.items():
            if self._should_publish(event, self._published_runs.get(key), now):
                self._published_runs[key] = event
                yield event
        yield from snapshot.activity
        if snapshot.gpus is not None:
            yield GpuEvent(time=now, node=self.node, gpus=snapshot.gpus)
        yield HeartbeatEvent(
            time=now,
            node=self.node,
            interval_s=interval_s,
            runs=list(snapshot.runs) if self._tracker.knows_all_runs else None,
            sources={"gpus": reading.health},
        )

    @staticmethod
    def _should_publish(event: RunEvent, previous: RunEvent | None, now: float) -> bool:
        """Return whether the run is new, has changed, or is due to be published again."""
        if previous is None or now - previous.time >= _RESEND_RUN_S:
            return True
        return event.model_copy(update={"time": previous.time}) != previous

    def _log_driver_change(self, health: Health) -> None:
        if health.state == self._driver_state:
            return
        self._driver_state = health.state
        if health.state == "ok":
            log.info("The GPUs of %s can be read now.", self._host)
        else:
            log.warning("The GPUs of %s cannot be read: %r.", self._host, health.detail)
