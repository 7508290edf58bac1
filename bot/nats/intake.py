"""Passes the stream's messages to the bus, and waits until the engine has applied them."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from bot.ingest import admission
from bot.ingest.limits import MAX_NODES
from bot.ingest.sink import EventSink
from bot.nats.reader import StoredMessage
from bot.text.cards import strip_control_chars
from collectors.common.units import HOUR, MIB
from collectors.events import Event
from collectors.link.nats import wire

log = logging.getLogger(__name__)

_POLL_S = 0.01
# If the engine has run for this long without applying a queued event, it has skipped that event.
_APPLY_TIMEOUT_S = 30.0
_BYTES_PER_YIELD = MIB // 8  # how much is handled before yielding to the event loop
# The bus limits only the number of queued events, but one `JobsEvent` can be as large as thousands
# of other events.
_MAX_BYTES_QUEUED = 2 * MIB


class Intake:
    """Turns stored messages into events on the bus, within each node's limits.

    `objection` takes a node's name, and returns why its events must be skipped, or None.
    """

    def __init__(self, bus: EventSink, objection: Callable[[str], str | None]) -> None:
        self._bus, self._refusal_reason = bus, objection
        self._logged_at: dict[str, float] = {}  # by node, when a skipped event was last logged
        self._rate_limiters: dict[str, admission.RateLimiter] = defaultdict(admission.RateLimiter)
        # By node, the `stream` and `seq` of the latest event that is queued on the bus.
        self._pending: dict[str, tuple[str, int]] = {}
        self._queued_bytes = 0

    async def apply(self, batch: list[StoredMessage]) -> None:
        """Publish the batch's events, and return once the batch is safe to acknowledge.

        The stream's order is kept across nodes, because a run on several nodes is tracked from all
        their events together.
        """
        runs_to_store: set[str] = set()
        for stored in batch:
            yields_before = self._queued_bytes // _BYTES_PER_YIELD
            for event in self._events(stored):
                self._note_pending(event)
                if (
                    event.type == "error"
                    or event.type == "run_ended"
                    or (event.type == "checkpoint" and event.complete)
                ):
                    runs_to_store.add(event.run)
                await self._bus.publish(event)
            if self._queued_bytes > _MAX_BYTES_QUEUED:
                await self._wait_until_applied()
            elif self._queued_bytes // _BYTES_PER_YIELD > yields_before:
                await asyncio.sleep(0)  # yield, so that a long backlog does not delay commands
        await self._wait_until_applied()
        # Store the runs that had an error, a complete checkpoint or an end. No later event repeats
        # those facts, and an acknowledged message is never read again.
        self._bus.commit(filter(None, map(self._bus.engine.cluster.run_of, runs_to_store)))

    def _events(self, stored: StoredMessage) -> Iterator[Event]:
        """Yield the acceptable events of one message, and log why any others are skipped."""
        if stored.subject.rpartition(".")[0] != wire.EVENTS:
            return
        node = wire.node_of(stored.subject)
        log_skipped = partial(self._log_skipped, node)
        if refusal := self._refusal_reason(node):
            log_skipped(refusal.rstrip("."))
            return
        if len(self._rate_limiters) > MAX_NODES:
            self._rate_limiters.clear()
        # A message over the rate limit is skipped, because waiting would delay every node. The rate
        # is measured by the stream's timestamps, so reading a backlog quickly does not exceed it.
        rate_limiter = self._rate_limiters[node]
        if stored.time and rate_limiter.wait_s(stored.time.timestamp()):
            limit = f"{admission.MESSAGES_PER_S:,} messages or {admission.BYTES_PER_S // MIB} MiB"
            log_skipped(f"it sends over {limit} a second")
            return
        try:
            lines, skew_s = wire.unpack(stored.data), _skew_s(stored)
        except ValueError as error:
            rate_limiter.spend(len(stored.data))
            log_skipped(str(error))
            return
        rate_limiter.spend(len(lines))
        self._queued_bytes += len(lines)
        cluster, now = self._bus.engine.cluster, self._bus.clock()
        yield from admission.accepted_events(
            cluster, node, lines, now, log_skipped, skew_s, light=True
        )

    def _note_pending(self, event: Event) -> None:
        if event.stream is not None and event.seq is not None:
            stream, seq = self._pending.get(event.node, (None, -1))
            latest = max(seq, event.seq) if stream == event.stream else event.seq
            self._pending[event.node] = event.stream, latest

    async def _wait_until_applied(self) -> None:
        """Wait until the engine has applied, or skipped, every pending event."""
        pending, self._pending, self._queued_bytes = self._pending, {}, 0
        engine, deadline = self._bus.engine, self._bus.clock() + _APPLY_TIMEOUT_S
        for node, (stream, seq) in pending.items():
            while not self._has_applied(node, stream, seq) and engine.now < deadline:
                await asyncio.sleep(_POLL_S)

    def _has_applied(self, name: str, stream: str, seq: int) -> bool:
        cluster = self._bus.engine.cluster
        if (node := cluster.nodes.get(name)) is None:
            return name in cluster.settings.ignore_nodes
        return node.last_seq(stream) >= seq

    def _log_skipped(self, node: str, problem: str) -> None:
        """Log why an event was skipped, at most once an hour for each node."""
        now, logged_at = self._bus.clock(), self._logged_at
        has_room = node in logged_at or len(logged_at) < MAX_NODES
        if has_room and now - logged_at.get(node, 0) > HOUR:
            logged_at[node] = now
            log.warning(
                "Skipped an event from %s: %s.",
                strip_control_chars(node),
                strip_control_chars(problem),
            )


def _skew_s(stored: StoredMessage) -> float:
    """Return the seconds to add to a message's times, if its collector could not correct them.

    A collector cannot measure clock skew until a bot has answered it. For messages sent before
    then, the NATS server's timestamp stands in for the bot's clock.
    """
    sent = stored.headers.get(wire.UNCHECKED_CLOCK)
    if sent is None or stored.time is None:
        return 0.0
    seconds = stored.time.timestamp() - float(sent)
    # A smaller difference may be only the time that the message took to arrive.
    return seconds if math.isfinite(seconds) and abs(seconds) > wire.PUBLISH_TIMEOUT_S else 0.0
