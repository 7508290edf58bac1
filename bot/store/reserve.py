"""Room that the database keeps for itself, so that a full disk can still be written to.

A spare file would not do: once it was deleted, whatever is filling the disk would take its room.
This room is inside the files that SQLite overwrites: free pages, and a journal that it never
deletes.
"""

import errno
import logging
import os
import shutil
import sqlite3
import tempfile
from contextlib import suppress
from pathlib import Path

from collectors.units import MIB

log = logging.getLogger(__name__)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_SPARE_BYTES = 2 * MIB
_TRIAL_BYTES = 8192  # too many to be kept in an inode
_SHARE_OF_FREE = 4  # it must not itself be what fills the disk


def write_error(folder: Path) -> OSError | None:
    """Only a write shows a quota, or the blocks that are kept for root."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_TRIAL_BYTES))
    except OSError as error:
        return error
    return None


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_in_use = False

    def tend(self, db: sqlite3.Connection) -> None:
        """Between transactions: note whether the disk is full, and otherwise top the room up."""
        folder = self._path.parent
        error = write_error(folder)
        is_full = error is not None and error.errno in NO_ROOM
        if error and is_full and not self.is_in_use:
            log.error(
                "%s: the disk is full (%s). The bot carries on in room that it set aside. "
                "Make room there.",
                *(folder, error.strerror),
            )
        elif self.is_in_use and not error:
            log.info("%s has room again.", folder)
        self.is_in_use = is_full
        # If it matters, the next real write meets the same fault, and reports it.
        with suppress(sqlite3.Error, OSError):
            db.execute("PRAGMA journal_mode = PERSIST")
            if not error and self._path.stat().st_size:  # an emptied file must be seen as such
                most = shutil.disk_usage(folder).free // _SHARE_OF_FREE
                _free_pages(db, min(most, _SPARE_BYTES))
                self._grow_journal(most)

    def _grow_journal(self, most: int) -> None:
        """Enough for a transaction that changes every page. One that starts with 0 is empty."""
        size = self._path.stat().st_size
        handle = os.open(f"{self._path}-journal", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            has = os.fstat(handle).st_size
            if (lacks := min(most, size + size // 64) - has) > 0:
                os.posix_fallocate(handle, has, lacks)
        finally:
            os.close(handle)


def _free_pages(db: sqlite3.Connection, wanted_bytes: int) -> None:
    query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    if db.execute(query).fetchall()[0][0] < wanted_bytes // 2:
        # Each is a transaction. Pages freed in the one that made them might never be written.
        db.execute("DROP TABLE IF EXISTS spare")
        db.execute(f"CREATE TABLE spare AS SELECT zeroblob({wanted_bytes})")
        db.execute("DROP TABLE spare")
