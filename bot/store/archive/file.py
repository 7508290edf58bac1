"""Opens the archive's file, and replaces it if it turns out to be damaged."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from bot.store.archive import schema
from bot.store.connection import is_damage, rename_damaged

log = logging.getLogger(__name__)

ARCHIVE = "archive.db"

T = TypeVar("T")

_LOCK_WAIT_S = 1.0


class ArchiveError(Exception):
    """The archive cannot be used just now. The message gives the cause and the fix."""


class ArchiveFile:
    """A connection that opens on first use. Only one thread at a time may call `use`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None
        self._inode = 0

    def use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` in one transaction. Raises `ArchiveError`."""
        try:
            try:
                return self._attempt(work)
            except sqlite3.Error as error:
                if not is_damage(error):
                    raise
                self._replace(str(error))
            return self._attempt(work)
        except (sqlite3.Error, OSError) as error:
            self.close()
            reason = error.strerror if isinstance(error, OSError) else error
            raise ArchiveError(
                f"Cannot use {self.path}: {reason}. Check its disk, and close whatever has it "
                "open. If that does not help, move the file aside."
            ) from None

    def interrupt(self) -> None:
        """Abort the statement in progress. Any thread may call this."""
        if db := self._db:
            with suppress(sqlite3.Error):
                db.interrupt()

    def close(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        # A file that was deleted or replaced would otherwise go on being used, unseen.
        if self._db and (not self.path.exists() or self.path.stat().st_ino != self._inode):
            self.close()
        with self._db or self._open() as db:
            self._upgrade(db)  # each time, since the file may have been emptied
            return work(db)

    def _open(self) -> sqlite3.Connection:
        with suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        self._inode = self.path.stat().st_ino
        db = self._db = sqlite3.connect(self.path, timeout=_LOCK_WAIT_S, check_same_thread=False)
        db.text_factory = lambda data: data.decode(errors="replace")
        return db

    def _upgrade(self, db: sqlite3.Connection) -> None:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > len(schema.MIGRATIONS):
            raise ArchiveError(
                f"{self.path} was written by a later gpuward, and is left untouched. "
                "Upgrade gpuward, or move the file aside."
            )
        if version < len(schema.MIGRATIONS):
            db.executescript(schema.upgrade_from(max(0, version)))

    def _replace(self, damage: str) -> None:
        self.close()
        log.error(
            "%s is damaged (%s). It is kept as %s, and history and reports start afresh.",
            self.path,
            damage,
            rename_damaged(self.path).name,
        )
