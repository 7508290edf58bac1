"""Runs all work on the archive in one thread, and keeps the archive up to date."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from bot.clock import Clock
from bot.store.archive import filing
from bot.store.archive.file import ARCHIVE, ArchiveError, ArchiveFile
from bot.store.archive.inbox import Inbox
from bot.store.archive.reader import ArchiveReader
from bot.store.connection import Database
from collectors.common.units import HOUR, MINUTE

log = logging.getLogger(__name__)

T = TypeVar("T")

_FILE_EVERY_S = 5.0
_FILED_AT_ONCE = 200


class Archive:
    """The archive, as the event loop uses it. Work is done in the order in which it is asked."""

    def __init__(self, connection: Database) -> None:
        self.inbox = Inbox(connection)
        self.problem: str | None = None  # why the latest attempt to file has failed
        self._file = ArchiveFile(connection.path.with_name(ARCHIVE))
        self._thread = ThreadPoolExecutor(1, "archive")
        self._filing = asyncio.Lock()
        self._main, self._well_at, self._has_logged = connection, 0.0, False

    async def run(self, clock: Clock, keep_s: float) -> None:
        """File new records and delete expired ones, until cancelled."""
        self._well_at, expire_at = clock(), clock() + _FILE_EVERY_S
        while True:
            await self.catch_up()
            self._log_lasting_problem(clock())
            if clock() >= expire_at:
                expire_at = clock() + HOUR
                await self.expire(clock() - keep_s, clock())
            await asyncio.sleep(_FILE_EVERY_S)

    async def catch_up(self) -> None:
        """File the inbox's entries until it is empty. A failure sets `problem`."""
        try:
            async with self._filing:
                while entries := self.inbox.oldest(_FILED_AT_ONCE):
                    await self._submit(partial(filing.file_entries, entries=entries.values()))
                    self.inbox.remove(entries.items())
        except (ArchiveError, sqlite3.Error) as error:
            self.problem = str(error)
        except Exception:
            if self.problem is None:
                log.exception("Filing records in the archive failed.")
            self.problem = "Filing records in the archive failed. The bot's log says why."
        else:
            self.problem = None

    async def expire(self, before: float, now: float) -> None:
        """Delete what dates from before a time, in steps between which queries are answered."""
        try:
            while await self._submit(partial(filing.expire, before=before, now=now)):
                pass
        except ArchiveError as error:
            log.debug("Expired records stay for another hour: %s", error)

    def read(self, query: Callable[[ArchiveReader], T]) -> asyncio.Future[T]:
        """Run a query, which sees nothing that is filed after this call. Raises `ArchiveError`."""
        return self._submit(lambda db: query(ArchiveReader(db)))

    def close(self) -> None:
        """Abandon any work in progress. What has not been filed stays in the inbox."""
        self._file.interrupt()
        self._thread.shutdown(cancel_futures=True)
        self._file.close()

    def _submit(self, work: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(self._file.use, work))

    def _log_lasting_problem(self, now: float) -> None:
        """Log a problem once, unless it is brief or the main database has reported the disk."""
        if self.problem is None and self._has_logged:
            log.info("%s is up to date again.", self._file.path)
            self._has_logged = False
        if self.problem is None or self._main.is_degraded:
            self._well_at = now
        elif now - self._well_at > MINUTE and not self._has_logged:
            log.warning("%s Meanwhile, new records wait in the main database.", self.problem)
            self._has_logged = True
