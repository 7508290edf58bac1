"""Handing the stream's messages to the bus, and waiting until the engine has applied them."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from bot.bus import Bus
from bot.cards import harmless
from bot.nats.reader import Stored
from bot.state import admission
from bot.state.limits import MOST_NODES
from collectors.events import CheckpointEvent, ErrorEvent, Event, RunEndedEvent
from collectors.link.nats import wire
from collectors.units import HOUR, MIB

log = logging.getLogger(__name__)

_POLL_S = 0.01
# An engine that has run for this long since an event was queued has skipped it.
_SKIPPED_S = 30.0
_BYTES_PER_TURN = MIB // 8
# The bus counts events, and one queue of jobs weighs as much as thousands.
_MOST_BYTES_QUEUED = 2 * MIB


class Intake:
    def __init__(self, bus: Bus, objection: Callable[[str], str | None]) -> None:
        self._bus, self._objection = bus, objection
        self._complained_at: dict[str, float] = {}
        self._paces: dict[str, admission.Pace] = defaultdict(admission.Pace)
        self._awaited: dict[str, tuple[str, int]] = {}  # by node
        self._queued_bytes = 0

    async def apply(self, batch: list[Stored]) -> None:
        """In the stream's order, since a run on several nodes is followed through them all."""
        to_store: set[str] = set()
        for stored in batch:
            turn = self._queued_bytes // _BYTES_PER_TURN
            for event in self._events(stored):
                self._await(event)
                if isinstance(event, ErrorEvent | RunEndedEvent) or (
                    isinstance(event, CheckpointEvent) and event.complete
                ):
                    to_store.add(event.run)
                await self._bus.publish(event)
            if self._queued_bytes > _MOST_BYTES_QUEUED:
                await self._until_applied()
            elif self._queued_bytes // _BYTES_PER_TURN > turn:
                await asyncio.sleep(0)  # a long backlog must not hold up commands
        await self._until_applied()
        # No later event makes up for these, and once acknowledged they are not read again.
        self._bus.carry_out(filter(None, map(self._bus.engine.cluster.run_of, to_store)))

    def _events(self, stored: Stored) -> Iterator[Event]:
        if stored.subject.rpartition(".")[0] != wire.EVENTS:
            return
        node = wire.node_of(stored.subject)
        complain = partial(self._complain, node)
        if objection := self._objection(node):
            complain(objection.rstrip("."))
            return
        if len(self._paces) > MOST_NODES:
            self._paces.clear()
        # Waiting would hold up every node. By the stream's clock, catching up is no haste.
        pace = self._paces[node]
        if stored.time and pace.wait_s(stored.time.timestamp()):
            most = f"{admission.MESSAGES_PER_S:,} messages or {admission.BYTES_PER_S // MIB} MiB"
            complain(f"it sends over {most} a second")
            return
        try:
            lines, skew_s = wire.unpack(stored.data), _skew_s(stored)
        except ValueError as error:
            pace.spend(len(stored.data))
            complain(str(error))
            return
        pace.spend(len(lines))
        self._queued_bytes += len(lines)
        cluster, now = self._bus.engine.cluster, self._bus.clock()
        yield from admission.own_events(cluster, node, lines, now, complain, skew_s)

    def _await(self, event: Event) -> None:
        if event.stream is not None and event.seq is not None:
            stream, seq = self._awaited.get(event.node, (None, -1))
            latest = max(seq, event.seq) if stream == event.stream else event.seq
            self._awaited[event.node] = event.stream, latest

    async def _until_applied(self) -> None:
        awaited, self._awaited, self._queued_bytes = self._awaited, {}, 0
        engine, skipped_at = self._bus.engine, self._bus.clock() + _SKIPPED_S
        for node, (stream, seq) in awaited.items():
            while not self._has_applied(node, stream, seq) and engine.now < skipped_at:
                await asyncio.sleep(_POLL_S)

    def _has_applied(self, name: str, stream: str, seq: int) -> bool:
        cluster = self._bus.engine.cluster
        if (node := cluster.nodes.get(name)) is None:
            return name in cluster.site.ignore_nodes
        return node.last_seq(stream) >= seq

    def _complain(self, node: str, problem: str) -> None:
        now, said = self._bus.clock(), self._complained_at
        if now - said.get(node, 0) > HOUR and (node in said or len(said) < MOST_NODES):
            said[node] = now
            log.warning("Skipped an event from %s: %s.", harmless(node), harmless(problem))


def _skew_s(stored: Stored) -> float:
    """With no bot to ask, the NATS server's clock stood in for the bot's."""
    sent = stored.headers.get(wire.UNCHECKED_CLOCK)
    if sent is None or stored.time is None:
        return 0.0
    seconds = stored.time.timestamp() - float(sent)
    # A smaller difference may be the message's journey.
    return seconds if math.isfinite(seconds) and abs(seconds) > wire.STORE_S else 0.0
