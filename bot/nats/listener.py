"""Keeps the bot connected to NATS, and feeds the bus from the stream."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from bot.ingest.sink import EventSink
from bot.nats.collectors import Collectors
from bot.nats.intake import Intake
from bot.nats.reader import Reader, StoredMessage, StreamPosition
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
from collectors.link.reconnect import Reconnector

log = logging.getLogger(__name__)

_MAX_RECONNECT_WAIT_S = 5.0
_STABLE_CONNECTION_S = 30.0  # a connection that lasts this long resets the back-off
_RETRY_S = 0.5
_SHUTDOWN_TIMEOUT_S = 1.0  # how long shutdown waits for the current batch


class Listener:
    """The bot's NATS client. It reads collectors' events and carries requests to them."""

    def __init__(self, bus: EventSink, access: Access) -> None:
        self._bus, self._access = bus, access
        self._reconnector = Reconnector(
            _MAX_RECONNECT_WAIT_S, _STABLE_CONNECTION_S, "Trying again."
        )
        self._position = StreamPosition()
        self._is_behind = False  # the stream has messages that have not been read yet
        self._last_server: str | None = None  # tried last when reconnecting

    async def run(self) -> None:
        """Listen, reconnecting as needed, until cancelled.

        Raises `ConfigError` if NATS rejects the settings before they have ever worked.
        """
        await self._reconnector.run(self._connect)

    async def _connect(self) -> None:
        """Open one connection and use it until it fails."""
        try:
            async with connected(
                self._access, "gpuward", wire.BOT_INBOX, needs_api=True, avoiding=self._last_server
            ) as session:
                self._last_server = session.server
                collectors = Collectors(self._bus, session.client, lambda: self._is_behind)
                intake = Intake(self._bus, collectors.refusal_reason)
                await session.run(collectors.run, partial(self._keep_reading, session, intake))
        except NatsError as error:
            self._reconnector.note_failure(error.topic, str(error), is_setting=error.is_setting)

    async def _keep_reading(self, session: Session, intake: Intake) -> None:
        """Read the stream, and retry on the same connection if JetStream fails.

        Requests to collectors do not use JetStream, so they keep working while it elects a leader.
        """
        while True:
            reader = Reader(session, self._position)
            try:
                await reader.open()
                raise_if_cancelled()
                log.info("Listening on %s.", session.server)
                self._reconnector.note_success()
                session.note_stream_works()
                await session.run(reader.listen, partial(self._read, reader, intake))
            except CONNECTION_ERRORS as error:
                raise_if_cancelled()
                text = f"Cannot read the stream {wire.STREAM} at {self._access}: {reason(error)}."
                self._reconnector.note_failure("stream", text)
                session.note_stream_failure(text)
            finally:
                self._is_behind = False
            await asyncio.sleep(_RETRY_S)

    async def _read(self, reader: Reader, intake: Intake) -> None:
        """Apply and acknowledge one batch after another, forever."""

        async def apply_and_acknowledge(batch: list[StoredMessage]) -> None:
            await intake.apply(batch)
            await reader.acknowledge()

        while True:
            self._is_behind = reader.has_more
            batch = await reader.next_batch()
            raise_if_cancelled()
            self._is_behind |= reader.has_more
            applying = asyncio.create_task(apply_and_acknowledge(batch))
            try:
                await asyncio.shield(applying)
            except asyncio.CancelledError:
                # Try to finish the batch, or the bot would read it again at its next start.
                with suppress(*CONNECTION_ERRORS):
                    await asyncio.wait_for(applying, _SHUTDOWN_TIMEOUT_S)
                raise
