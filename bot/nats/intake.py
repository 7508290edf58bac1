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
from collectors.events import Event
from collectors.link.nats import wire
from collectors.link.peer import own_events
from collectors.link.skew import shifted

log = logging.getLogger(__name__)

_POLL_S = 0.01
# An engine that has run for this long since an event was queued has skipped it.
_SKIPPED_S = 30.0
_MOST_COMPLAINTS = 4096


class Intake:
    def __init__(self, bus: Bus, objection: Callable[[str], str | None]) -> None:
        self._bus, self._objection = bus, objection
        self._complained: set[str] = set()

    async def apply(self, batch: list[Stored]) -> None:
        # Node by node, so that rules seldom run between two of a node's messages.
        by_node: dict[str, list[Stored]] = defaultdict(list)
        for stored in batch:
            if stored.subject.rpartition(".")[0] == wire.EVENTS:
                by_node[wire.node_of(stored.subject)].append(stored)
        awaited: dict[str, tuple[str, int]] = {}
        for node, messages in by_node.items():
            if objection := self._objection(node):
                self._complain(node, objection.rstrip("."))
                continue
            for event in self._events(node, messages):
                if event.stream is not None and event.seq is not None:
                    stream, seq = awaited.get(node, (None, -1))
                    latest = max(seq, event.seq) if stream == event.stream else event.seq
                    awaited[node] = event.stream, latest
                await self._bus.publish(event)
            await asyncio.sleep(0)  # a long backlog must not hold up commands
        engine, skipped_at = self._bus.engine, self._bus.clock() + _SKIPPED_S
        for node, (stream, seq) in awaited.items():
            while not self._has_applied(node, stream, seq) and engine.now < skipped_at:
                await asyncio.sleep(_POLL_S)

    def _events(self, node: str, messages: list[Stored]) -> Iterator[Event]:
        for stored in messages:
            try:
                lines, skew_s = wire.unpack(stored.data), _skew_s(stored)
            except ValueError as error:
                self._complain(node, str(error))
                continue
            for event in own_events(lines, node, partial(self._complain, node)):
                yield shifted(event, skew_s) if skew_s else event

    def _has_applied(self, name: str, stream: str, seq: int) -> bool:
        cluster = self._bus.engine.cluster
        if (node := cluster.nodes.get(name)) is None:
            return name in cluster.site.ignore_nodes
        return node.stream == stream and node.seq >= seq

    def _complain(self, node: str, problem: str) -> None:
        if node not in self._complained and len(self._complained) < _MOST_COMPLAINTS:
            self._complained.add(node)
            log.warning("Skipped an event from %s: %s.", harmless(node), harmless(problem))


def _skew_s(stored: Stored) -> float:
    """With no bot to ask, the NATS server's clock stood in for the bot's."""
    sent = stored.headers.get(wire.UNCHECKED_CLOCK)
    if sent is None or stored.time is None:
        return 0.0
    seconds = stored.time.timestamp() - float(sent)
    # A smaller difference may be the message's journey.
    return seconds if math.isfinite(seconds) and abs(seconds) > wire.STORE_S else 0.0
