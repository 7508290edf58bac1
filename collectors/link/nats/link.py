"""The collector's end of NATS: events go into the stream, whether or not the bot is there."""

import asyncio
import hashlib
from contextlib import suppress
from functools import partial

from nats import errors
from nats.aio.msg import Msg
from nats.js.errors import APIError, NoStreamResponseError

from collectors.clock import Clock
from collectors.config import CollectorSettings
from collectors.events import RunEndedEvent
from collectors.link.base import Ask, TurnedAwayError
from collectors.link.frames import Call, Pong, Refused, Result, parse_frame
from collectors.link.nats import wire
from collectors.link.nats.access import Access
from collectors.link.nats.session import (
    BROKEN,
    NatsError,
    Session,
    connected,
    heed_cancellation,
    reason,
)
from collectors.link.remote import BATCH_BYTES, FLUSH_POLL_S, RemoteLink

_HELLO_S = 5.0  # the bot may first wait for an earlier holder of the name
_RETRY_S = 0.5
_HEADER_BYTES = 512
_OVER_STREAMS_LIMIT = 10054  # JetStream's code for "message size exceeds maximum allowed"


class NatsLink(RemoteLink):
    def __init__(
        self, settings: CollectorSettings, access: Access, now: Clock, ping_s: float
    ) -> None:
        # A ping vouches for a node whose events are queued, so it comes as often as they do.
        super().__init__(settings, now, min(ping_s, settings.interval))
        self._access = access
        self._is_online = False
        self._server: str | None = None  # the latest
        self._room_bytes = 0  # in one message
        self._bot_life: str | None = None  # of the latest bot to answer
        self._to_recall: set[str] = set()  # runs whose descriptions the bot may have forgotten

    async def flush(self) -> None:
        while self._is_online and self._backlog:
            await asyncio.sleep(FLUSH_POLL_S)

    async def run(self, answer: Ask) -> None:
        await self._redial.run(partial(self._connect, answer))

    async def _connect(self, answer: Ask) -> None:
        name, inbox = f"gpuward-collector {self._node}", wire.subject(wire.INBOX, self._node)
        try:
            async with connected(self._access, name, inbox, avoiding=self._server) as session:
                self._is_online, self._server = True, session.server
                self._room_bytes = session.client.max_payload - _HEADER_BYTES
                await session.run(partial(self._listen, session, answer))
                await session.run(partial(self._send_events, session), partial(self._ping, session))
        except NatsError as error:
            self._redial.note_failure(error.topic, str(error), is_setting=error.is_setting)
        finally:
            self._is_online = False

    async def _listen(self, session: Session, answer: Ask) -> None:
        async def send(reply: str, result: Result) -> None:
            with suppress(*BROKEN):  # the bot asks again
                await session.client.publish(reply, result.model_dump_json().encode())

        async def take(message: Msg) -> None:
            if isinstance(call := parse_frame(message.data), Call):
                self._start_answering(call, answer, partial(send, message.reply))

        requests = wire.subject(wire.REQUESTS, self._node, self._backlog.stream)
        await session.client.subscribe(requests, cb=take)
        await self._greet(session)  # before any event: the name may be taken, or the clock wrong

    async def _ping(self, session: Session) -> None:
        while True:
            await asyncio.sleep(self._ping_s)
            await self._greet(session)
            heed_cancellation()

    async def _greet(self, session: Session) -> None:
        subject, hello = wire.subject(wire.HELLO, self._node), self._hello().model_dump_json()
        try:
            reply = await session.client.request(subject, hello.encode(), _HELLO_S)
        except (errors.NoRespondersError, TimeoutError):
            return  # the stream keeps its events
        match parse_frame(reply.data):
            case Refused(reason=objection):
                raise TurnedAwayError(objection)
            case Pong() as pong:
                self._note_clock(pong)
                if pong.life != self._bot_life:
                    self._bot_life = pong.life
                    self._to_recall = {each.run for each in self._backlog.reminders(self._now())}
                    self._has_news.set()

    async def _send_events(self, session: Session) -> None:
        """One message at a time, each from the oldest event not yet stored, so order holds."""
        has_worked = False
        while True:
            heed_cancellation()
            self._has_news.clear()
            if not self._backlog and not self._to_recall:
                await self._wait_for_news()
                continue
            try:
                await self._send_oldest(session)
            except BROKEN as error:
                has_worked = False
                await self._recover(session, error)
            else:
                session.note_stream_works()
                if not has_worked:
                    self._note_connected(session.server)
                has_worked = True

    async def _send_oldest(self, session: Session) -> None:
        room = self._room_bytes
        entries = self._backlog.oldest(min(BATCH_BYTES, room // 2))
        recalled = set(self._to_recall)
        # A bot that was killed has forgotten what it learnt last, and this end may be old news
        # by the time that it is back.
        ended = {each.landmark.run for each in entries if isinstance(each.landmark, RunEndedEvent)}
        reminders = [
            each.model_dump_json().encode()
            for each in (self._backlog.reminders(self._now()) if recalled or ended else ())
            if each.run in recalled or each.run in ended
        ]
        for lines in (reminders, [each.line for each in entries]):
            data = wire.pack(map(self._corrected, lines))
            if len(data) > room:
                self._redial.say_once("size", _too_large(len(data)))
            elif lines:
                await self._store(session, data)
        self._to_recall -= recalled
        if entries:
            self._backlog.acknowledge(entries[-1].seq)

    async def _store(self, session: Session, data: bytes) -> None:
        # The stream drops a message that is sent again. If it has grown, the bot drops the overlap.
        headers = {"Nats-Msg-Id": hashlib.sha256(data).hexdigest()[:32]}
        if self._bot_life is None:
            headers[wire.UNCHECKED_CLOCK] = repr(self._now())
        subject = wire.subject(wire.EVENTS, self._node)
        try:
            await session.jetstream.publish(subject, data, wire.STORE_S, headers=headers)
        except APIError as error:
            if error.err_code == _OVER_STREAMS_LIMIT:  # or it would be sent again for ever
                self._room_bytes = len(data) - 1
            raise

    async def _recover(self, session: Session, error: Exception) -> None:
        heed_cancellation()
        why = reason(error)
        if isinstance(error, NoStreamResponseError):
            why = "it has no leader, or the bot has not yet created it"
            with suppress(*BROKEN):  # most nodes are not allowed to
                if (await session.ensure_stream()).state.last_seq == 0:
                    await asyncio.sleep(_RETRY_S)
                    return
        text = f"The stream {wire.STREAM} at {self._access} takes no events: {why}."
        self._redial.note_failure("stream", text)
        session.note_stream_failure(text)
        heed_cancellation()
        await asyncio.sleep(_RETRY_S)


def _too_large(size: int) -> str:
    return (
        f"Dropped an event of {size // 1024:,} KiB when compressed, which is more than NATS takes. "
        "Raise max_payload on its servers, and the stream's max_msg_size if it has one."
    )
