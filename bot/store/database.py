"""Locking the state folder, and opening its database."""

import fcntl
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bot.store.connection import Database, is_out_of_reach
from bot.store.reserve import NO_ROOM, write_error
from bot.store.schema import latest_version, upgrade_from

log = logging.getLogger(__name__)

DATABASE = "gpuward.db"

_COLUMNS = """SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
              WHERE t.type = 'table'"""


class StateError(Exception):
    """The state folder cannot be used. The text says why and how to mend it."""


@contextmanager
def open_database(state_dir: Path) -> Iterator[Database]:
    """The database, brought up to date, with the folder locked against a second bot."""
    path = state_dir / DATABASE
    with _locked(state_dir):
        _create(path)
        with closing(Database(path)) as database:
            with setting_aside_if_damaged(database):
                _check(database)
                _upgrade(database)
            yield database


def _unwritable(path: Path, reason: str | None) -> StateError:
    return StateError(
        f"Cannot write to {path}: {reason}. "
        "Mend that, or set server.state_dir to a folder of yours."
    )


@contextmanager
def _locked(state_dir: Path) -> Iterator[None]:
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
    """A full disk is carried on with. One that will never take a write is refused."""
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
    """If what the block reads makes no sense, an empty database takes the file's place."""
    path = database.path
    try:
        yield
    except (sqlite3.Error, ValueError) as error:
        if is_out_of_reach(error):
            raise StateError(
                f"Cannot use {path}: {error}. Check its disk, and close whatever has it open."
            ) from None
        # A validation error would quote the row.
        damage = "a row cannot be read" if isinstance(error, ValueError) else str(error)
        try:
            database.start_afresh(damage)
        except OSError as failure:
            raise StateError(
                f"{path} is damaged ({damage}), and cannot be replaced: {failure.strerror}. "
                "Move it aside to start afresh."
            ) from None


def _version(database: Database) -> int:
    return int(database.inspect("PRAGMA user_version")[0][0])


def _check(database: Database) -> None:
    if _version(database) > latest_version():
        return  # what is sound in a later release is not ours to judge
    if _version(database) < 0 or database.inspect("PRAGMA integrity_check(1)") != [("ok",)]:
        raise sqlite3.DatabaseError("it fails SQLite's integrity check")


def _upgrade(database: Database) -> None:
    path = database.path
    if (version := _version(database)) > latest_version():
        raise StateError(
            f"{path} was written by a later gpuward, and is left untouched. Upgrade gpuward."
        )
    if version < latest_version():
        try:
            database.executescript(upgrade_from(version))
        except sqlite3.Error as error:
            raise StateError(
                f"Cannot upgrade {path} from version {version}: {error}. It is left untouched. "
                "Go back to the release that wrote it, or move it aside to start afresh."
            ) from None
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript(upgrade_from(0))
        if not set(model.execute(_COLUMNS)) <= set(database.inspect(_COLUMNS)):
            raise sqlite3.DatabaseError("a table or a column is missing")
