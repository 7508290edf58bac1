"""Staying connected to NATS, and feeding the bus from its stream."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from bot.bus import Bus
from bot.nats.collectors import Collectors
from bot.nats.intake import Intake
from bot.nats.reader import Place, Reader, Stored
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
from collectors.link.redial import Redial

log = logging.getLogger(__name__)

_LONGEST_WAIT_S, _SETTLED_S = 5.0, 30.0
_RETRY_S = 0.5
_FINISH_S = 1.0


class Listener:
    def __init__(self, bus: Bus, access: Access) -> None:
        self._bus, self._access = bus, access
        self._redial = Redial(_LONGEST_WAIT_S, _SETTLED_S, "Trying again.")
        self._place = Place()
        self._is_behind = False
        self._server: str | None = None  # the latest

    async def run(self) -> None:
        """Until cancelled. Raises `ConfigError` if NATS has never accepted the settings."""
        await self._redial.run(self._connect)

    async def _connect(self) -> None:
        try:
            async with connected(
                self._access, "gpuward", wire.BOT_INBOX, needs_api=True, avoiding=self._server
            ) as link:
                self._server = link.server
                collectors = Collectors(self._bus, link.client, lambda: self._is_behind)
                intake = Intake(self._bus, collectors.objection)
                await link.run(collectors.run, partial(self._keep_reading, link, intake))
        except NatsError as error:
            self._redial.note_failure(error.topic, str(error), is_setting=error.is_setting)

    async def _keep_reading(self, session: Session, intake: Intake) -> None:
        """Requests need no JetStream, so the connection is kept while it elects a leader."""
        while True:
            reader = Reader(session, self._place)
            try:
                await reader.open()
                heed_cancellation()
                log.info("Listening on %s.", session.server)
                self._redial.note_success()
                session.note_stream_works()
                await session.run(reader.listen, partial(self._read, reader, intake))
            except BROKEN as error:
                heed_cancellation()
                text = f"Cannot read the stream {wire.STREAM} at {self._access}: {reason(error)}."
                self._redial.note_failure("stream", text)
                session.note_stream_failure(text)
            finally:
                self._is_behind = False
            await asyncio.sleep(_RETRY_S)

    async def _read(self, reader: Reader, intake: Intake) -> None:
        async def settle(batch: list[Stored]) -> None:
            await intake.apply(batch)
            await reader.acknowledge()

        while True:
            self._is_behind = reader.has_more
            batch = await reader.next_batch()
            heed_cancellation()
            self._is_behind |= reader.has_more
            settling = asyncio.create_task(settle(batch))
            try:
                await asyncio.shield(settling)
            except asyncio.CancelledError:
                with suppress(*BROKEN):  # or the next start would read this batch again
                    await asyncio.wait_for(settling, _FINISH_S)
                raise
