"""Polling hosts through ssh, and publishing what a collector on each would."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import count

from collectors.clock import Clock
from collectors.events import Event, GpuEvent, Health, HeartbeatEvent, RunEndedEvent, RunEvent
from collectors.ssh.census import HostTracker
from collectors.ssh.connection import Ssh
from collectors.ssh.hosts import node_name
from collectors.ssh.probe import Reading, probe

log = logging.getLogger(__name__)

Publish = Callable[[Event], Awaitable[None]]

_RESEND_RUN_S = 60.0


class SshWatch:
    def __init__(
        self, ssh: Ssh, hosts: Sequence[str], interval_s: float, publish: Publish, now: Clock
    ) -> None:
        self._hosts = [_Host(ssh, host, interval_s, publish, now) for host in hosts]
        self.nodes = [host.node for host in self._hosts]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for host in self._hosts:
                tasks.create_task(host.run())
            await asyncio.Future()


class _Host:
    """It has a loop of its own, with one reading in flight, so that it delays no other."""

    def __init__(self, ssh: Ssh, host: str, interval_s: float, publish: Publish, now: Clock):
        self.node = node_name(host)
        self._ssh, self._host, self._interval_s = ssh, host, interval_s
        self._publish, self._now = publish, now
        self._stream, self._sequence = uuid.uuid4().hex, count()
        self._tracker = HostTracker(self.node)
        self._described: dict[str, RunEvent] = {}
        self._driver = "ok"
        self._failing = False

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            try:
                await self._poll(began)
            except Exception as error:
                if not self._failing:
                    message = "%s cannot be read over ssh: %s. Trying again."
                    unforeseen = not isinstance(error, OSError)
                    log.warning(message, self._host, str(error).rstrip("."), exc_info=unforeseen)
                self._failing = True
            await asyncio.sleep(max(0, self._interval_s - (time.monotonic() - began)))

    async def _poll(self, began: float) -> None:
        reading = await probe(self._ssh, self._host, self._tracker.followed)
        # The bot takes a gap of several intervals for a blind spell, so a slow host says so.
        interval_s = max(self._interval_s, round(time.monotonic() - began))
        for event in self._events(reading, interval_s):
            stamp = {"stream": self._stream, "seq": next(self._sequence)}
            await self._publish(event.model_copy(update=stamp))
        if self._failing:
            log.info("%s can be read over ssh again.", self._host)
        self._failing = False
        self._note_driver(reading.health)

    def _events(self, reading: Reading, interval_s: float) -> Iterator[Event]:
        now = self._now()
        census = self._tracker.count(reading, now)
        for key in self._described.keys() - census.runs.keys():
            del self._described[key]
            yield RunEndedEvent(time=now, node=self.node, run=key)
        for key, event in census.runs.items():
            before = self._described.get(key)
            same = before and event.model_copy(update={"time": before.time}) == before
            if not (before and same and now - before.time < _RESEND_RUN_S):
                self._described[key] = event
                yield event
        yield from census.activity
        if census.gpus is not None:
            yield GpuEvent(time=now, node=self.node, gpus=census.gpus)
        yield HeartbeatEvent(
            time=now,
            node=self.node,
            interval_s=interval_s,
            runs=list(census.runs) if self._tracker.knows_all_runs else None,
            sources={"gpus": reading.health},
        )

    def _note_driver(self, health: Health) -> None:
        before, self._driver = self._driver, health.state
        if health.state == "ok" != before:
            log.info("The GPUs of %s can be read now.", self._host)
        elif health.state != before:
            log.warning("The GPUs of %s cannot be read: %r.", self._host, health.detail)
