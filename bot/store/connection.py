"""An SQLite connection that survives a full disk, another program's lock and a damaged file."""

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

# One call on a connection, kept so that a transaction can be replayed on another connection.
Step = Callable[[sqlite3.Connection], sqlite3.Cursor]

ALL_IS_LOST = (
    "mutes, links, what was learnt about runs and undelivered messages are lost, "
    "and open alerts may be posted again."
)

_UNAVAILABLE_CODES = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,  # what an exceeded quota gives
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_BUSY,
)
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# Waiting for a lock blocks the whole bot, and Slack waits only 3 s for an acknowledgement.
_LOCK_WAIT_MS = 1000
_MIN_RETRY_S = 2.0
# An attempt to recover blocks the whole bot, so the next waits this many times as long as it took.
_RETRY_PAUSE_FACTOR = 50


def _result_code(error: Exception) -> int:
    """Return the primary SQLite result code, or 0 for an error that has none."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_unavailable(error: Exception) -> bool:
    """Return whether the error is about access to the file, rather than about its contents."""
    return _result_code(error) in _UNAVAILABLE_CODES


def is_damage(error: Exception) -> bool:
    """Return whether the error shows that the file is corrupt, or is no database."""
    return _result_code(error) in _DAMAGE_CODES


class Database:
    """The bot's database, used like an `sqlite3.Connection`. Write only in a `with` block.

    When the disk refuses a write, the work moves to a copy in memory, which is written back as
    soon as the disk accepts it. A damaged file is set aside and replaced by an empty database.
    In both cases the open transaction is replayed, so the caller sees no error.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._disk = self._current = self._connect()
        self._steps: list[Step] | None = None  # of the open transaction, for a replay
        self._reserve: Reserve | None = None
        self._retry_at = 0.0

    @property
    def is_degraded(self) -> bool:
        """Whether the work is in memory only, or the disk is full and the reserve is in use."""
        return not self._is_on_disk or bool(self._reserve and self._reserve.is_in_use)

    @property
    def connection(self) -> sqlite3.Connection:
        """The connection in use, for reading only. Its errors are raised, not recovered from."""
        return self._current

    @property
    def _is_on_disk(self) -> bool:
        return self._current is self._disk

    def reserve_space(self) -> None:
        """Start keeping a `Reserve`. This writes to the file, so check the file first."""
        self._reserve = Reserve(self.path)
        self._replenish_reserve()

    def execute(self, statement: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        return self._run(lambda db: db.execute(statement, values))

    def executemany(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        kept = list(rows)
        self._run(lambda db: db.executemany(statement, kept))

    def executescript(self, script: str) -> None:
        self._run(lambda db: db.executescript(script))

    def inspect(self, query: str) -> list[Any]:
        """Return a query's rows. Unlike `execute`, raise any error instead of recovering."""
        return self._current.execute(query).fetchall()

    def __enter__(self) -> None:
        self._recover_if_due()
        self._replenish_reserve()
        self._steps = []

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._current.in_transaction:
                self._run(lambda db: db.execute("COMMIT"))
                if self._is_on_disk:
                    self._set_lock_timeout(_LOCK_WAIT_MS)
        finally:
            self._steps = None
            self._current.rollback()

    def recreate(self, damage: str, consequence: str = ALL_IS_LOST) -> None:
        """Rename the damaged file, start an empty database and log both. Raises `OSError`."""
        aside = rename_damaged(self.path)
        self.path.touch(mode=0o600)
        self._current.close()
        self._disk.close()
        self._disk = self._current = self._connect()
        log.error(
            "%s is damaged (%s). It is kept as %s, and the bot starts afresh: %s",
            self.path,
            damage,
            aside.name,
            consequence,
        )
        steps, self._steps = self._steps, None
        self.executescript(upgrade_from(0))
        self._steps = steps

    def copy_to_memory(self) -> sqlite3.Connection:
        """Return a copy of the whole database, for the caller to close or to `replace_contents`."""
        copy = sqlite3.connect(":memory:")
        try:
            self._current.backup(copy, progress=_give_up_if_busy)
        except sqlite3.Error:
            copy.close()
            raise
        return copy

    def replace_contents(self, copy: sqlite3.Connection) -> None:
        """Overwrite the database with `copy`, atomically, and take ownership of `copy`.

        If the disk refuses the write, the work carries on in `copy` until the disk accepts it.
        """
        if not self._is_on_disk:
            self._current.close()
            self._current = copy
            return
        try:
            copy.backup(self._disk, progress=_give_up_if_busy)
        except sqlite3.Error as error:
            self._work_from(copy, error)
        else:
            copy.close()

    def close(self) -> None:
        """Close the database, after a last attempt to write back any work in memory."""
        if not self._is_on_disk and not self._write_back():
            log.error("%s still cannot be written. The changes held in memory are lost.", self.path)
        self._current.close()
        self._disk.close()

    def _connect(self) -> sqlite3.Connection:
        # SQLite's default rollback journal is kept, because WAL is unsafe on a network file system.
        return sqlite3.connect(self.path, timeout=_LOCK_WAIT_MS / 1000)

    def _set_lock_timeout(self, milliseconds: int) -> None:
        self._disk.execute(f"PRAGMA busy_timeout = {milliseconds}")

    def _run(self, step: Step) -> sqlite3.Cursor:
        """Run one step. After a fault of the disk or file, recover and replay the transaction."""
        if self._steps is None:
            self._recover_if_due()
        try:
            cursor = step(self._current)
        except sqlite3.Error as error:
            if _result_code(error) == sqlite3.SQLITE_BUSY:
                # The lock may be held for hours, so stop waiting until a write succeeds.
                self._set_lock_timeout(0)
            if is_damage(error):
                self.recreate(str(error))
            elif _result_code(error) == sqlite3.SQLITE_ERROR and self._has_been_emptied():
                self.recreate("it has been emptied")
            elif is_unavailable(error) and self._is_on_disk:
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
        """Detect a file truncated to nothing, which SQLite reports only as a missing table."""
        self._current.rollback()
        return self.inspect("PRAGMA page_count") == [(0,)]

    def _move_to_memory(self, error: sqlite3.Error) -> None:
        self._disk.rollback()
        with suppress(OSError):
            # SQLite can still read a deleted file, but only if its journal is gone too.
            if not self.path.exists():
                Path(f"{self.path}-journal").unlink()
        self._work_from(self.copy_to_memory(), error)

    def _work_from(self, copy: sqlite3.Connection, error: sqlite3.Error) -> None:
        self._current, self._retry_at = copy, time.monotonic() + _MIN_RETRY_S
        is_locked = _result_code(error) == sqlite3.SQLITE_BUSY
        fix = "Close whatever has it open" if is_locked else "Free some space, or fix the disk"
        log.error(
            "Cannot write to %s (%s). Alerts and commands carry on from memory, "
            "but a restart would forget them. %s.",
            self.path,
            error,
            fix,
        )

    def _replenish_reserve(self) -> None:
        if self._reserve and self._is_on_disk:
            self._reserve.replenish(self._disk)

    def _recover_if_due(self) -> None:
        if self.is_degraded and (began := time.monotonic()) >= self._retry_at:
            if not self._is_on_disk:
                self._write_back()
            self._replenish_reserve()
            took_s = time.monotonic() - began
            self._retry_at = began + max(_MIN_RETRY_S, _RETRY_PAUSE_FACTOR * took_s)

    def _write_back(self) -> bool:
        """Try to copy the database from memory to disk, and return whether that worked."""
        try:
            # A deleted file is created again. A different file that has taken its place, such as
            # a restored backup, is never opened, so it is not overwritten.
            with suppress(FileExistsError):
                self.path.touch(mode=0o600, exist_ok=False)
                deleted, self._disk = self._disk, self._connect()
                deleted.close()
            self._current.backup(self._disk, progress=_give_up_if_busy)  # atomic
        except (sqlite3.Error, OSError):
            return False
        self._current.close()
        self._current = self._disk
        log.info("%s can be written again, and is up to date.", self.path)
        return True


def rename_damaged(path: Path) -> Path:
    """Rename a damaged database and its journal to an unused name, and return that name."""
    stem = f"{path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (Path(f"{stem}-{number}") for number in count(1))
    aside = next(name for name in names if not name.exists())
    path.rename(aside)
    # If these files stayed, SQLite would apply them to the new database.
    for suffix in ("-journal", "-wal"):
        companion = Path(f"{path}{suffix}")
        with suppress(FileNotFoundError), companion.open("rb") as file:
            if any(file.read(1)):
                companion.rename(f"{aside}{suffix}")
            else:  # a journal that starts with a zero byte is only reserved space
                companion.unlink()
    return aside


def _give_up_if_busy(status: int, _left: int, _pages: int) -> None:
    """Abort a backup that meets another program's lock. Python would wait forever."""
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        error = sqlite3.OperationalError("database is locked")
        error.sqlite_errorcode = sqlite3.SQLITE_BUSY  # so that a lock is not mistaken for damage
        raise error
