"""Reading the stream strictly in order, through a durable consumer.

JetStream delivers a lost message again only after later ones, whose events would make its own
look like repeats. So a gap is filled at once, by asking the stream for what is missing.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from nats.aio.msg import Msg
from nats.errors import NotJSMessageError
from nats.js import api
from nats.js.errors import NotFoundError

from collectors.link.nats import wire
from collectors.link.nats.session import Session, heed_cancellation

log = logging.getLogger(__name__)

_CONSUMER = "bot"
_DELIVERIES = f"{wire.BOT_INBOX}.deliveries"
_WINDOW = 2048  # messages delivered and not yet acknowledged
_FETCHED_AT_ONCE = 32  # NATS cuts off a client for which over 64 MiB waits
_ACK_WAIT_S = 10.0
_QUIET_S = 3.0  # after which the consumer is asked whether something was lost
_TRICKLE_S = 0.25


class Stored(NamedTuple):
    subject: str
    data: bytes
    headers: dict[str, str]
    time: datetime | None  # by the NATS server's clock


@dataclass
class Place:
    """How far the engine has got. It outlasts a connection, whose last acknowledgement may not."""

    stream_created: datetime | None = None
    seq: int = 0


class Reader:
    def __init__(self, session: Session, place: Place) -> None:
        self._session, self._jetstream, self._place = session, session.jetstream, place
        self._delivered: dict[int, Msg] = {}
        self._arrival = asyncio.Event()
        self._last_sent = self._taken = 0
        self.has_more = False

    async def open(self) -> None:
        stream, place = await self._session.ensure_stream(), self._place
        try:
            consumer = await self._jetstream.consumer_info(wire.STREAM, _CONSUMER)
        except NotFoundError:
            config = api.ConsumerConfig(
                durable_name=_CONSUMER,
                deliver_subject=_DELIVERIES,
                ack_policy=api.AckPolicy.ALL,
                ack_wait=_ACK_WAIT_S,
                max_ack_pending=_WINDOW,
            )
            consumer = await self._jetstream.add_consumer(wire.STREAM, config)
        if stream.created != place.stream_created:
            place.stream_created, place.seq = stream.created, 0
        place.seq = max(place.seq, consumer.ack_floor.stream_seq if consumer.ack_floor else 0)
        self._note(consumer)

    async def listen(self) -> None:
        subscription = await self._session.client.subscribe(_DELIVERIES, cb=self._take)
        try:
            await asyncio.Future()
        finally:
            with suppress(Exception):  # the connection may be what broke
                await subscription.unsubscribe()

    async def next_batch(self) -> list[Stored]:
        """As much as is waiting, so that rules see how things are, and not how they were."""
        while not self._delivered and self._last_sent <= self._place.seq:
            if not await self._arrives_within(_QUIET_S):
                self._note(await self._jetstream.consumer_info(wire.STREAM, _CONSUMER))
                heed_cancellation()
        while self.has_more and len(self._delivered) < _WINDOW:
            if not await self._arrives_within(_TRICKLE_S):
                break
        first, self._taken = self._place.seq + 1, max(self._last_sent, self._place.seq)
        if first <= self._taken and first not in self._delivered:
            first = await self._first_kept(first)
        self._taken = max(first - 1, min(self._taken, first + _WINDOW - 1))
        wanted = range(first, self._taken + 1)
        found = {seq: _stored(held) for seq in wanted if (held := self._delivered.get(seq))}
        missing = [seq for seq in wanted if seq not in found]
        for start in range(0, len(missing), _FETCHED_AT_ONCE):
            some = missing[start : start + _FETCHED_AT_ONCE]
            fetched = zip(some, await asyncio.gather(*map(self._fetch, some)), strict=True)
            found |= {seq: stored for seq, stored in fetched if stored}
            heed_cancellation()
        return [found[seq] for seq in sorted(found)]

    async def acknowledge(self) -> None:
        """The engine has applied the latest batch."""
        self._place.seq = self._taken
        done = [self._delivered.pop(seq) for seq in sorted(self._delivered) if seq <= self._taken]
        if done:
            await done[-1].ack()

    async def _take(self, message: Msg) -> None:
        with suppress(NotJSMessageError):
            seq = message.metadata.sequence.stream
            self._delivered[seq], self._last_sent = message, max(self._last_sent, seq)
            self.has_more = message.metadata.num_pending > 0
            self._arrival.set()

    def _note(self, consumer: api.ConsumerInfo) -> None:
        if consumer.delivered:
            self._last_sent = max(self._last_sent, consumer.delivered.stream_seq)
        self.has_more = bool(consumer.num_pending)

    async def _arrives_within(self, seconds: float) -> bool:
        self._arrival.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._arrival.wait()
        return self._arrival.is_set()

    async def _first_kept(self, wanted: int) -> int:
        kept = (await self._jetstream.stream_info(wire.STREAM)).state.first_seq
        if kept > wanted:
            log.warning(
                "The stream %s dropped %s messages before the bot read them. Raise its limits.",
                wire.STREAM,
                f"{kept - wanted:,}",
            )
        return max(kept, wanted)

    async def _fetch(self, seq: int) -> Stored | None:
        try:
            raw = await self._jetstream.get_msg(wire.STREAM, seq)
        except NotFoundError:
            return None
        return Stored(raw.subject or "", raw.data or b"", raw.headers or {}, raw.time)


def _stored(message: Msg) -> Stored:
    return Stored(message.subject, message.data, message.headers or {}, message.metadata.timestamp)
