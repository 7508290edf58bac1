"""A connection that outlasts a full disk, someone else's lock and a damaged file."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from bot.store.reserve import Reserve
from bot.store.schema import upgrade_from

log = logging.getLogger(__name__)

Step = Callable[[sqlite3.Connection], sqlite3.Cursor]

_OUT_OF_REACH = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),  # a quota gives the second
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_BUSY),
)
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_LOCK_WAIT_MS = 1000  # it holds up the whole bot, and Slack waits 3 s for an acknowledgement
_LOOK_S = 2.0
_TIMES_LONGER_BETWEEN_TRIES = 50  # a try holds up the whole bot


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_out_of_reach(error: Exception) -> bool:
    """Whether the error says nothing of what the file holds."""
    return _code(error) in _OUT_OF_REACH


class Database:
    """Used as an `sqlite3.Connection` is. Every write belongs in a `with` block.

    When the disk refuses a write, the work moves to a copy in memory, which is written back as
    soon as the disk takes it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._disk = self._current = self._connect()
        self._steps: list[Step] | None = None  # the open transaction's, in case it must be redone
        self._reserve: Reserve | None = None
        self._look_at = 0.0

    @property
    def is_in_trouble(self) -> bool:
        """Whether it is working from memory, or in its reserve."""
        return not self._is_on_disk or bool(self._reserve and self._reserve.is_in_use)

    @property
    def _is_on_disk(self) -> bool:
        return self._current is self._disk

    def keep_a_reserve(self) -> None:
        """It writes to the file, which must be known to be sound and of our version."""
        self._reserve = Reserve(self.path)
        self._tend_reserve()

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
        self._recover_if_due()
        self._tend_reserve()
        self._steps = []

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._current.in_transaction:
                self._take(lambda db: db.execute("COMMIT"))
                if self._is_on_disk:
                    self._wait_for_locks(_LOCK_WAIT_MS)
        finally:
            self._steps = None
            self._current.rollback()

    def start_afresh(self, damage: str) -> None:
        """Keep the file under a new name, and begin an empty one. Raises `OSError`."""
        aside = _set_aside(self.path)
        self.path.touch(mode=0o600)
        self._current.close()
        self._disk.close()
        self._disk = self._current = self._connect()
        log.error(
            "%s is damaged (%s). It is kept as %s, and the bot starts afresh: "
            "mutes, links, learnt rhythms and undelivered messages are lost, "
            "and open alerts may be posted again.",
            *(self.path, damage, aside.name),
        )
        steps, self._steps = self._steps, None
        self.executescript(upgrade_from(0))
        self._steps = steps

    def close(self) -> None:
        if not self._is_on_disk and not self._write_back():
            log.error("%s still cannot be written. What has happened since is lost.", self.path)
        self._current.close()
        self._disk.close()

    def _connect(self) -> sqlite3.Connection:
        # With a rollback journal: WAL is unsafe on a network file system.
        return sqlite3.connect(self.path, timeout=_LOCK_WAIT_MS / 1000)

    def _wait_for_locks(self, milliseconds: int) -> None:
        self._disk.execute(f"PRAGMA busy_timeout = {milliseconds}")

    def _take(self, step: Step) -> sqlite3.Cursor:
        if self._steps is None:
            self._recover_if_due()
        try:
            cursor = step(self._current)
        except sqlite3.Error as error:
            if _code(error) == sqlite3.SQLITE_BUSY:
                self._wait_for_locks(0)  # until a write gets through: it may be held for hours
            if _code(error) in _DAMAGE:
                self.start_afresh(str(error))
            elif _code(error) == sqlite3.SQLITE_ERROR and self._has_been_emptied():
                self.start_afresh("it has been emptied")
            elif is_out_of_reach(error) and self._is_on_disk:
                self._move_to_memory(error)
            else:
                raise
            for earlier in self._steps or ():
                earlier(self._current)
            cursor = step(self._current)
        if self._steps is not None:
            self._steps.append(step)
        return cursor

    def _has_been_emptied(self) -> bool:
        """SQLite takes that for a new database, and only misses the tables."""
        self._current.rollback()
        return self.inspect("PRAGMA page_count") == [(0,)]

    def _move_to_memory(self, error: sqlite3.Error) -> None:
        self._disk.rollback()
        with suppress(OSError):
            if not self.path.exists():  # SQLite can read a deleted file, but not beside a journal
                Path(f"{self.path}-journal").unlink()
        copy = sqlite3.connect(":memory:")
        self._disk.backup(copy, progress=_give_up_if_busy)
        self._current, self._look_at = copy, time.monotonic() + _LOOK_S
        is_locked = _code(error) == sqlite3.SQLITE_BUSY
        mend = "Close whatever has it open" if is_locked else "Make room there, or mend the disk"
        log.error(
            "Cannot write to %s (%s). Alerts and commands carry on from memory, "
            "but a restart would forget them. %s.",
            *(self.path, error, mend),
        )

    def _tend_reserve(self) -> None:
        if self._reserve and self._is_on_disk:
            self._reserve.tend(self._disk)

    def _recover_if_due(self) -> None:
        if self.is_in_trouble and (began := time.monotonic()) >= self._look_at:
            if not self._is_on_disk:
                self._write_back()
            self._tend_reserve()
            took_s = time.monotonic() - began
            self._look_at = began + max(_LOOK_S, _TIMES_LONGER_BETWEEN_TRIES * took_s)

    def _write_back(self) -> bool:
        try:
            # A file that was deleted is made again. One that took its place is not ours to replace.
            with suppress(FileExistsError):
                self.path.touch(mode=0o600, exist_ok=False)
                deleted, self._disk = self._disk, self._connect()
                deleted.close()
            self._current.backup(self._disk, progress=_give_up_if_busy)  # all of it, or none
        except (sqlite3.Error, OSError):
            return False
        self._current.close()
        self._current = self._disk
        log.info("%s can be written again, and is up to date.", self.path)
        return True


def _set_aside(path: Path) -> Path:
    stem = f"{path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (Path(f"{stem}-{number}") for number in count(1))
    aside = next(name for name in names if not name.exists())
    path.rename(aside)
    for ending in ("-journal", "-wal"):  # left here, they would be taken for the new file's
        companion = Path(f"{path}{ending}")
        with suppress(FileNotFoundError), companion.open("rb") as file:
            if any(file.read(1)):
                companion.rename(f"{aside}{ending}")
            else:  # it holds nothing but the reserve
                companion.unlink()
    return aside


def _give_up_if_busy(status: int, _left: int, _pages: int) -> None:
    """Python would wait for ever for someone else's lock."""
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        raise sqlite3.OperationalError("database is locked")
