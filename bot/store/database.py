"""Opening the state folder."""

import fcntl
import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bot.store.schema import MIGRATIONS


class StateError(Exception):
    """The state folder cannot be used. The text says why and how to mend it."""


@contextmanager
def open_database(state_dir: Path) -> Iterator[sqlite3.Connection]:
    """The database, brought up to date, with the folder locked against a second bot."""
    path = state_dir / "gpuward.db"
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (state_dir / "bot.lock").open("a")
        path.touch(mode=0o600)
    except OSError as error:
        raise StateError(
            f"Cannot write to {state_dir}: {error.strerror}. "
            "Set server.state_dir to a folder of yours."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateError(
                f"Another gpuward is using {state_dir}. "
                "Stop it, or set a different server.state_dir."
            ) from None
        # The default rollback journal is kept: WAL is unsafe on a network file system.
        with closing(sqlite3.connect(path)) as connection:
            _migrate(connection, path)
            yield connection


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    try:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise StateError(
                f"{path} was written by a later gpuward, and is left untouched. Upgrade gpuward."
            )
        for number, step in enumerate(MIGRATIONS[version:], start=version + 1):
            connection.executescript(f"BEGIN; {step} PRAGMA user_version = {number}; COMMIT;")
    except sqlite3.Error as error:
        raise StateError(f"Cannot use {path}: {error}. Move it aside to start afresh.") from None


def stored_token(state_dir: Path, name: str) -> str:
    """A secret that is generated on first use, and kept in a file that only we can read."""
    path = state_dir / name
    if not path.exists() or not path.read_text().strip():
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:  # noqa: PTH123
            print(secrets.token_urlsafe(32), file=file)
    return path.read_text().strip()
