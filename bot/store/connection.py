"""A connection that outlasts a full disk and a damaged file."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from bot.store.schema import upgrade_from

log = logging.getLogger(__name__)

Step = Callable[[sqlite3.Connection], sqlite3.Cursor]

_DISK_FAULTS = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),  # a quota gives the second
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY),
)
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_WRITE_BACK_S = 2.0
_TIMES_LONGER_BETWEEN_TRIES = 50  # a try holds up the whole bot


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_out_of_reach(error: Exception) -> bool:
    """Whether the error says nothing of what the file holds."""
    return _code(error) in (*_DISK_FAULTS, sqlite3.SQLITE_BUSY)


class Database:
    """Used as an `sqlite3.Connection` is. Every write belongs in a `with` block.

    When the disk refuses a write, the work moves to a copy in memory, which is written back as
    soon as the disk takes it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._disk = self._current = self._connect()
        self._steps: list[Step] | None = None  # the open transaction's, in case it must be redone
        self._write_back_at = 0.0

    @property
    def is_on_disk(self) -> bool:
        return self._current is self._disk

    def execute(self, statement: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        return self._take(lambda db: db.execute(statement, values))

    def executemany(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        kept = list(rows)
        self._take(lambda db: db.executemany(statement, kept))

    def executescript(self, script: str) -> None:
        self._take(lambda db: db.executescript(script))

    def inspect(self, query: str) -> list[Any]:
        """Unlike `execute`, it raises whatever is wrong with the file."""
        return self._current.execute(query).fetchall()

    def __enter__(self) -> None:
        self._write_back_if_due()
        self._steps = []

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._current.in_transaction:
                self._take(lambda db: db.execute("COMMIT"))
        finally:
            self._steps = None
            self._current.rollback()

    def start_afresh(self, damage: str) -> None:
        """Keep the file under a new name, and begin an empty one. Raises `OSError`."""
        stem = f"{self.path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
        names = (Path(f"{stem}-{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        self.path.rename(aside)
        with suppress(FileNotFoundError):  # or it would be played into the new file
            Path(f"{self.path}-journal").rename(f"{aside}-journal")
        self.path.touch(mode=0o600)
        self._current.close()
        self._disk.close()
        self._disk = self._current = self._connect()
        log.error(
            "%s is damaged (%s). It is kept as %s, and the bot starts afresh: "
            "mutes, links and learnt rhythms are lost, and open alerts may be posted again.",
            *(self.path, damage, aside.name),
        )
        steps, self._steps = self._steps, None
        self.executescript(upgrade_from(0))
        self._steps = steps

    def close(self) -> None:
        if not self.is_on_disk and not self._write_back():
            log.error("%s still cannot be written. What has happened since is lost.", self.path)
        self._current.close()
        self._disk.close()

    def _connect(self) -> sqlite3.Connection:
        # The default rollback journal is kept: WAL is unsafe on a network file system.
        return sqlite3.connect(self.path)

    def _take(self, step: Step) -> sqlite3.Cursor:
        if self._steps is None:
            self._write_back_if_due()
        try:
            cursor = step(self._current)
        except sqlite3.Error as error:
            if _code(error) in _DAMAGE:
                self.start_afresh(str(error))
            elif _code(error) in _DISK_FAULTS and self.is_on_disk:
                self._move_to_memory(error)
            else:
                raise
            for earlier in self._steps or ():
                earlier(self._current)
            cursor = step(self._current)
        if self._steps is not None:
            self._steps.append(step)
        return cursor

    def _move_to_memory(self, error: sqlite3.Error) -> None:
        self._disk.rollback()
        copy = sqlite3.connect(":memory:")
        self._disk.backup(copy, progress=_give_up_if_busy)
        self._current, self._write_back_at = copy, time.monotonic() + _WRITE_BACK_S
        log.error(
            "Cannot write to %s (%s). Alerts and commands carry on from memory, "
            "but a restart would forget them. Make room there, or mend the disk.",
            *(self.path, error),
        )

    def _write_back_if_due(self) -> None:
        if not self.is_on_disk and (began := time.monotonic()) >= self._write_back_at:
            self._write_back()
            took_s = time.monotonic() - began
            self._write_back_at = began + max(_WRITE_BACK_S, _TIMES_LONGER_BETWEEN_TRIES * took_s)

    def _write_back(self) -> bool:
        try:
            self._current.backup(self._disk, progress=_give_up_if_busy)  # all of it, or none
        except sqlite3.Error:
            return False
        self._current.close()
        self._current = self._disk
        log.info("%s can be written again, and is up to date.", self.path)
        return True


def _give_up_if_busy(status: int, _left: int, _pages: int) -> None:
    """Python would wait for ever for someone else's lock."""
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        raise sqlite3.OperationalError("database is locked")
