"""The collector's end of the NATS link."""

import asyncio
import hashlib
from contextlib import suppress
from functools import partial

from nats import errors
from nats.aio.msg import Msg
from nats.js.errors import APIError, NoStreamResponseError

from collectors.common.clock import Clock
from collectors.config import CollectorSettings
from collectors.events import RunEndedEvent
from collectors.link.base import Ask, LinkRejectedError
from collectors.link.frames import Call, Pong, Refused, Result, parse_frame
from collectors.link.nats import wire
from collectors.link.nats.access import Access
from collectors.link.nats.session import (
    CONNECTION_ERRORS,
    NatsError,
    Session,
    connected,
    raise_if_cancelled,
    reason,
)
from collectors.link.nats.stream import NoStorageError
from collectors.link.remote import BATCH_BYTES, FLUSH_POLL_S, RemoteLink

# Before the bot replies, it may spend 3 s checking whether the name's previous holder is alive.
_HELLO_TIMEOUT_S = 5.0
_RETRY_S = 0.5
_HEADER_BYTES = 512  # reserved for headers, which count towards the server's `max_payload`
_MESSAGE_TOO_LARGE = 10054  # JetStream's code for "message size exceeds maximum allowed"


class NatsLink(RemoteLink):
    """A `Link` through NATS. Events go into a JetStream stream, even while the bot is down.

    An event leaves the backlog once the stream has stored it. Requests bypass the stream.
    """

    def __init__(
        self, settings: CollectorSettings, access: Access, now: Clock, ping_s: float
    ) -> None:
        # Ping at least once per poll. While the node's events are queued in the stream, its pings
        # are the bot's only evidence that the node is alive.
        super().__init__(settings, now, min(ping_s, settings.interval))
        self._access = access
        self._is_online = False
        self._last_server: str | None = None  # tried last when reconnecting
        self._max_message_bytes = 0  # set on connecting
        self._bot_connection_id: str | None = None  # the latest `Pong.life`
        self._runs_to_describe: set[str] = set()  # the bot may have lost these runs' descriptions

    async def flush(self) -> None:
        """Wait until the stream has stored every event, or the connection is down."""
        while self._is_online and self._backlog:
            await asyncio.sleep(FLUSH_POLL_S)

    async def run(self, answer: Ask) -> None:
        """Send events and pass requests to `answer`, reconnecting as needed, until cancelled."""
        await self._reconnector.run(partial(self._connect, answer))

    async def _connect(self, answer: Ask) -> None:
        """Open one connection and use it until it fails."""
        name, inbox = f"gpuward-collector {self._node}", wire.subject(wire.INBOX, self._node)
        try:
            async with connected(self._access, name, inbox, avoiding=self._last_server) as session:
                self._is_online, self._last_server = True, session.server
                self._max_message_bytes = session.client.max_payload - _HEADER_BYTES
                await session.run(partial(self._register, session, answer))
                await session.run(
                    partial(self._send_events, session), partial(self._ping_forever, session)
                )
        except NatsError as error:
            self._reconnector.note_failure(error.topic, str(error), is_setting=error.is_setting)
        finally:
            self._is_online = False

    async def _register(self, session: Session, answer: Ask) -> None:
        """Subscribe to the bot's requests, and claim the node's name."""

        async def send(reply: str, result: Result) -> None:
            with suppress(*CONNECTION_ERRORS):  # the bot repeats a request that gets no answer
                await session.client.publish(reply, result.model_dump_json().encode())

        async def on_call(message: Msg) -> None:
            if isinstance(call := parse_frame(message.data), Call):
                self._start_answering(call, answer, partial(send, message.reply))

        requests = wire.subject(wire.REQUESTS, self._node, self._backlog.stream)
        await session.client.subscribe(requests, cb=on_call)
        # The hello precedes every event, because the name may be taken or the clock may be wrong.
        await self._send_hello(session)

    async def _ping_forever(self, session: Session) -> None:
        while True:
            await asyncio.sleep(self._ping_s)
            await self._send_hello(session)
            raise_if_cancelled()

    async def _send_hello(self, session: Session) -> None:
        """Send a `Hello` and act on the reply. Raises `LinkRejectedError` if the bot refuses."""
        subject, hello = wire.subject(wire.HELLO, self._node), self._hello().model_dump_json()
        try:
            reply = await session.client.request(subject, hello.encode(), _HELLO_TIMEOUT_S)
        except (errors.NoRespondersError, TimeoutError):
            return  # the bot is down or busy, and the stream keeps the events meanwhile
        match parse_frame(reply.data):
            case Refused(reason=refusal):
                raise LinkRejectedError(refusal)
            case Pong() as pong:
                self._note_clock(pong)
                if pong.life != self._bot_connection_id:
                    self._bot_connection_id = pong.life
                    descriptions = self._backlog.run_descriptions(self._now())
                    self._runs_to_describe = {event.run for event in descriptions}
                    self._has_new_events.set()

    async def _send_events(self, session: Session) -> None:
        """Send the backlog to the stream, forever.

        To keep the events in order, only one message is in flight at a time, and each message
        starts at the oldest event that the stream has not stored.
        """
        is_working = False
        while True:
            raise_if_cancelled()
            self._has_new_events.clear()
            if not self._backlog and not self._runs_to_describe:
                await self._wait_for_events()
                continue
            try:
                await self._send_oldest(session)
            except CONNECTION_ERRORS as error:
                is_working = False
                await self._recover(session, error)
            else:
                session.note_stream_works()
                if not is_working:
                    self._note_connected(session.server)
                is_working = True

    async def _send_oldest(self, session: Session) -> None:
        """Send any run descriptions that are due, and then one batch of the oldest events."""
        max_bytes = self._max_message_bytes
        entries = self._backlog.oldest(min(BATCH_BYTES, max_bytes // 2))
        requested = set(self._runs_to_describe)
        # A run's description is also resent just before its end. A bot that was killed loses its
        # latest state, and by the time it restarts, this collector will have forgotten the run.
        ended = {
            entry.landmark.run for entry in entries if isinstance(entry.landmark, RunEndedEvent)
        }
        descriptions = self._encoded_descriptions(requested | ended)
        for lines in (descriptions, [entry.line for entry in entries]):
            data = wire.pack(map(self._on_bot_clock, lines))
            if len(data) > max_bytes:
                self._reconnector.log_once("size", _too_large_text(len(data)))
            elif lines:
                await self._store(session, data)
        self._runs_to_describe -= requested
        if entries:
            self._backlog.acknowledge(entries[-1].seq)

    def _encoded_descriptions(self, runs: set[str]) -> list[bytes]:
        if not runs:
            return []
        descriptions = self._backlog.run_descriptions(self._now())
        return [event.model_dump_json().encode() for event in descriptions if event.run in runs]

    async def _store(self, session: Session, data: bytes) -> None:
        """Publish one message, and wait until the stream has stored it."""
        # The stream drops a resent message by this id. If the batch has gained events since the
        # first attempt, its id differs, and the bot drops the repeated events by their `seq`.
        headers = {"Nats-Msg-Id": hashlib.sha256(data).hexdigest()[:32]}
        if self._bot_connection_id is None:
            headers[wire.UNCHECKED_CLOCK] = repr(self._now())
        subject = wire.subject(wire.EVENTS, self._node)
        try:
            await session.jetstream.publish(subject, data, wire.PUBLISH_TIMEOUT_S, headers=headers)
        except APIError as error:
            if error.err_code == _MESSAGE_TOO_LARGE:
                # The stream has a lower limit than the server. Without adopting that limit, the
                # link would resend the same message forever.
                self._max_message_bytes = len(data) - 1
            raise

    async def _recover(self, session: Session, error: Exception) -> None:
        """Handle a failed publish: create the stream if it is missing, or log. Then pause."""
        raise_if_cancelled()
        why = reason(error)
        if isinstance(error, NoStreamResponseError):
            why = "it has no leader, or the bot has not yet created it"
            try:
                stream = await session.ensure_stream()
            except NoStorageError as full:
                why = str(full)
            except CONNECTION_ERRORS:
                pass  # most nodes have no permission to create the stream
            else:
                if stream.state.last_seq == 0:  # the stream is new, so there is nothing to report
                    await asyncio.sleep(_RETRY_S)
                    return
        text = f"The stream {wire.STREAM} at {self._access} is not accepting events: {why}."
        self._reconnector.note_failure("stream", text)
        session.note_stream_failure(text)
        raise_if_cancelled()
        await asyncio.sleep(_RETRY_S)


def _too_large_text(size: int) -> str:
    return (
        f"Dropped an event of {size // 1024:,} KiB when compressed, which is more than NATS takes. "
        "Raise max_payload on its servers, and the stream's max_msg_size if it has one."
    )
