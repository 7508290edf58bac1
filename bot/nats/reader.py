"""Reads the JetStream stream strictly in order, through a durable consumer.

JetStream redelivers a lost message only after it has delivered later ones. By then the engine has
seen higher `seq` numbers, and would drop the lost message's events as repeats. So the reader fills
each gap at once, by fetching the missing messages from the stream.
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
from collectors.link.nats.session import Session, raise_if_cancelled

log = logging.getLogger(__name__)

_CONSUMER = "bot"
_DELIVERIES = f"{wire.BOT_INBOX}.deliveries"
_MAX_UNACKNOWLEDGED = 2048  # the limit on delivered but unacknowledged messages, and so on a batch
_MAX_PARALLEL_FETCHES = (
    32  # NATS disconnects a client that has over 64 MiB waiting to be sent to it
)
_ACK_WAIT_S = 10.0
_IDLE_CHECK_S = 3.0  # after this long with no delivery, ask the consumer whether one was lost
_BATCH_WAIT_S = 0.25  # how long an unfinished batch waits for its next message


class StoredMessage(NamedTuple):
    """One message from the stream, whether it was delivered or fetched."""

    subject: str
    data: bytes
    headers: dict[str, str]
    time: datetime | None  # when the stream stored the message, on the NATS server's clock


@dataclass
class StreamPosition:
    """How far through the stream the engine has got.

    It is kept across connections, because a connection's last acknowledgement may be lost.
    """

    stream_created: datetime | None = None  # changes if the stream is deleted and created again
    seq: int = 0  # the stream's number for the last applied message; unrelated to an event's `seq`


class Reader:
    """Returns the stream's messages in batches, in order and without gaps.

    Call `open` first. Then run `listen` in one task, while another task alternates `next_batch` and
    `acknowledge`.
    """

    def __init__(self, session: Session, place: StreamPosition) -> None:
        self._session, self._jetstream, self._position = session, session.jetstream, place
        self._delivered: dict[int, Msg] = {}  # the unacknowledged messages, by sequence number
        self._arrival = asyncio.Event()
        self._last_sent_seq = 0  # the last message that the server sent, which may have been lost
        self._batch_end_seq = 0  # the last message of the latest batch
        self.has_more = False  # the server has messages that it has not sent yet

    async def open(self) -> None:
        """Create the stream and the consumer if they are missing, and find where to resume."""
        stream, position = await self._session.ensure_stream(), self._position
        try:
            consumer = await self._jetstream.consumer_info(wire.STREAM, _CONSUMER)
        except NotFoundError:
            config = api.ConsumerConfig(
                durable_name=_CONSUMER,
                deliver_subject=_DELIVERIES,
                ack_policy=api.AckPolicy.ALL,
                ack_wait=_ACK_WAIT_S,
                max_ack_pending=_MAX_UNACKNOWLEDGED,
            )
            consumer = await self._jetstream.add_consumer(wire.STREAM, config)
        if stream.created != position.stream_created:  # a new stream numbers its messages from 1
            position.stream_created, position.seq = stream.created, 0
        if consumer.ack_floor:
            position.seq = max(position.seq, consumer.ack_floor.stream_seq)
        self._note_consumer_state(consumer)

    async def listen(self) -> None:
        """Receive the consumer's deliveries until cancelled."""
        subscription = await self._session.client.subscribe(_DELIVERIES, cb=self._on_delivery)
        try:
            await asyncio.Future()
        finally:
            with suppress(Exception):  # the connection may already be broken
                await subscription.unsubscribe()

    async def next_batch(self) -> list[StoredMessage]:
        """Wait for messages, and return as many as are waiting, in order, up to the batch limit.

        Large batches let the rules evaluate the current state rather than an outdated one.
        """
        await self._wait_for_deliveries()
        first = self._position.seq + 1
        last = max(self._last_sent_seq, self._position.seq)
        if first <= last and first not in self._delivered:
            first = await self._first_available_seq(first)
        last = min(last, first + _MAX_UNACKNOWLEDGED - 1)
        # If the stream has dropped the whole range, the batch is empty and ends after the gap.
        self._batch_end_seq = max(first - 1, last)
        return await self._messages(range(first, self._batch_end_seq + 1))

    async def acknowledge(self) -> None:
        """Record that the engine has applied the latest batch, and acknowledge it to JetStream."""
        self._position.seq = self._batch_end_seq
        seqs = sorted(seq for seq in self._delivered if seq <= self._batch_end_seq)
        applied = [self._delivered.pop(seq) for seq in seqs]
        if applied:
            await applied[-1].ack()  # under `AckPolicy.ALL`, this covers all earlier messages

    async def _wait_for_deliveries(self) -> None:
        """Wait until the server has sent a message, and then for as long as more keep arriving."""
        while not self._delivered and self._last_sent_seq <= self._position.seq:
            if not await self._arrives_within(_IDLE_CHECK_S):
                self._note_consumer_state(
                    await self._jetstream.consumer_info(wire.STREAM, _CONSUMER)
                )
                raise_if_cancelled()
        while self.has_more and len(self._delivered) < _MAX_UNACKNOWLEDGED:
            if not await self._arrives_within(_BATCH_WAIT_S):
                break

    async def _messages(self, wanted: range) -> list[StoredMessage]:
        """Return the messages with these numbers, fetching any that were not delivered."""
        found = {seq: _stored(message) for seq in wanted if (message := self._delivered.get(seq))}
        missing = [seq for seq in wanted if seq not in found]
        for start in range(0, len(missing), _MAX_PARALLEL_FETCHES):
            seqs = missing[start : start + _MAX_PARALLEL_FETCHES]
            fetched = await asyncio.gather(*map(self._fetch, seqs))
            found |= {seq: stored for seq, stored in zip(seqs, fetched, strict=True) if stored}
            raise_if_cancelled()
        return [found[seq] for seq in sorted(found)]

    async def _on_delivery(self, message: Msg) -> None:
        with suppress(NotJSMessageError):
            seq = message.metadata.sequence.stream
            self._delivered[seq] = message
            self._last_sent_seq = max(self._last_sent_seq, seq)
            self.has_more = message.metadata.num_pending > 0
            self._arrival.set()

    def _note_consumer_state(self, consumer: api.ConsumerInfo) -> None:
        if consumer.delivered:
            self._last_sent_seq = max(self._last_sent_seq, consumer.delivered.stream_seq)
        self.has_more = bool(consumer.num_pending)

    async def _arrives_within(self, seconds: float) -> bool:
        """Wait for the next delivery, and return whether it arrived in time."""
        self._arrival.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._arrival.wait()
        return self._arrival.is_set()

    async def _first_available_seq(self, wanted: int) -> int:
        """Return `wanted` or, if the stream has dropped that message, the oldest one it has."""
        kept = (await self._jetstream.stream_info(wire.STREAM)).state.first_seq
        if kept > wanted:
            log.warning(
                "The stream %s dropped %s messages before the bot read them. Raise its limits.",
                wire.STREAM,
                f"{kept - wanted:,}",
            )
        return max(kept, wanted)

    async def _fetch(self, seq: int) -> StoredMessage | None:
        """Fetch one message from the stream. Returns None if the stream no longer has it."""
        try:
            raw = await self._jetstream.get_msg(wire.STREAM, seq)
        except NotFoundError:
            return None
        return StoredMessage(raw.subject or "", raw.data or b"", raw.headers or {}, raw.time)


def _stored(message: Msg) -> StoredMessage:
    return StoredMessage(
        message.subject, message.data, message.headers or {}, message.metadata.timestamp
    )
