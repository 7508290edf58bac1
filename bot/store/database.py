"""Locks the state folder, and opens, checks and upgrades its database."""

import fcntl
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bot.store.connection import ALL_IS_LOST, Database, is_unavailable
from bot.store.reserve import NO_ROOM, write_error
from bot.store.schema import latest_version, schema_at, upgrade_from

log = logging.getLogger(__name__)

DATABASE = "gpuward.db"

_COLUMNS = """SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
              WHERE t.type = 'table'"""


class StateError(Exception):
    """The state folder cannot be used. The message gives the cause and the fix."""


@contextmanager
def open_database(state_dir: Path) -> Iterator[Database]:
    """Lock the state folder, and open and upgrade its database. No row is checked."""
    with open_without_upgrading(state_dir) as database:
        if stored_version(database) < latest_version():
            upgraded = database.copy_to_memory()
            try:
                upgrade(upgraded, database.path)
            except StateError:
                upgraded.close()
                raise
            database.replace_contents(upgraded)
        yield database


@contextmanager
def open_without_upgrading(state_dir: Path) -> Iterator[Database]:
    """Lock the state folder and open its database, which is sound but may be of an old version."""
    path = state_dir / DATABASE
    with _locked(state_dir):
        _create(path)
        with closing(Database(path)) as database:
            with setting_aside_if_damaged(database):
                _check(database)
                if database.inspect("PRAGMA page_count") == [(0,)]:  # a new file
                    database.executescript(upgrade_from(0))
            yield database


def _unwritable(path: Path, reason: str | None) -> StateError:
    return StateError(
        f"Cannot write to {path}: {reason}. Fix that, or set server.state_dir to a folder of yours."
    )


@contextmanager
def _locked(state_dir: Path) -> Iterator[None]:
    """Create the state folder if necessary, and lock it against a second bot."""
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (state_dir / "bot.lock").open("a")
    except FileExistsError:
        raise _unwritable(state_dir, "it is not a folder") from None
    except OSError as error:
        raise _unwritable(Path(error.filename), error.strerror) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateError(
                f"Another gpuward is using {state_dir}. "
                "Stop it, or set a different server.state_dir."
            ) from None
        except OSError as error:  # as on Lustre mounted without `flock`
            raise _unwritable(state_dir, f"it cannot be locked ({error.strerror})") from None
        yield


def _create(path: Path) -> None:
    """Create the file if it is missing. A full disk is tolerated; any other write error is not."""
    if (refusal := write_error(path.parent)) and refusal.errno not in NO_ROOM:
        raise _unwritable(path.parent, refusal.strerror)
    try:
        if path.exists() and not path.stat().st_size:
            log.warning("%s is empty, so the bot starts afresh.", path)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


@contextmanager
def setting_aside_if_damaged(database: Database) -> Iterator[None]:
    """Replace the file with an empty database if the block fails to read it.

    Raises `StateError` instead if the file is only unavailable, for example locked.
    """
    path = database.path
    try:
        yield
    except (sqlite3.Error, ValueError) as error:
        if is_unavailable(error):
            raise StateError(
                f"Cannot use {path}: {error}. Check its disk, and close whatever has it open."
            ) from None
        # A validation error is not logged, because its text quotes the row.
        damage = "a row cannot be read" if isinstance(error, ValueError) else str(error)
        set_aside(database, damage)


def set_aside(database: Database, damage: str, consequence: str = ALL_IS_LOST) -> None:
    """Rename the damaged file and start an empty database. Raises `StateError` if that fails."""
    try:
        database.recreate(damage, consequence)
    except OSError as failure:
        raise StateError(
            f"{database.path} is damaged ({damage}), and cannot be replaced: {failure.strerror}. "
            "Move it aside to start afresh."
        ) from None


def stored_version(database: Database) -> int:
    return int(database.inspect("PRAGMA user_version")[0][0])


def upgrade(copy: sqlite3.Connection, path: Path) -> None:
    """Apply the missing migrations to a copy of the file at `path`. Raises `StateError`."""
    (version,) = copy.execute("PRAGMA user_version").fetchone()
    try:
        copy.executescript(upgrade_from(version))
    except sqlite3.Error as error:
        raise StateError(
            f"Cannot upgrade {path} from version {version}: {error}. It is left untouched. "
            "Go back to the release that wrote it, or move it aside to start afresh."
        ) from None


def _check(database: Database) -> None:
    """Raise `StateError` if the file is too new, and `sqlite3.Error` if it is damaged."""
    version = stored_version(database)
    if version > latest_version():  # checked first: a later schema would look like damage
        raise StateError(
            f"{database.path} was written by a later gpuward, and is left untouched. "
            "Upgrade gpuward."
        )
    if version < 0 or database.inspect("PRAGMA integrity_check(1)") != [("ok",)]:
        raise sqlite3.DatabaseError("it fails SQLite's integrity check")
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript(schema_at(version))
        if not set(model.execute(_COLUMNS)) <= set(database.inspect(_COLUMNS)):
            raise sqlite3.DatabaseError("a table or a column is missing")
