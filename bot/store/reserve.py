"""Reserves disk space for the database, so that it can still be written when the disk is full.

A spare file would not work: once it was deleted, whatever is filling the disk would take the space.
The space is kept inside files that SQLite overwrites in place: as free pages in the database, and
as a journal that is never deleted.
"""

import errno
import logging
import os
import shutil
import sqlite3
import tempfile
from contextlib import suppress
from pathlib import Path

from collectors.common.units import MIB

log = logging.getLogger(__name__)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_SPARE_BYTES = 2 * MIB
_TEST_WRITE_BYTES = 8192  # too large to be stored inside an inode, so it needs a real block
# Each allocation takes at most a quarter of the free space, so that the reserve never fills a disk.
_FREE_SPACE_DIVISOR = 4


def write_error(folder: Path) -> OSError | None:
    """Make a test write in the folder, and return its error if it fails.

    Only a real write reveals a quota, or that the remaining blocks are reserved for root.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_TEST_WRITE_BYTES))
    except OSError as error:
        return error
    return None


class Reserve:
    """The space reserved for one database. `is_in_use` is true while the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_in_use = False

    def replenish(self, db: sqlite3.Connection) -> None:
        """Check if the disk is full, and if not refill the reserve. Call between transactions."""
        folder = self._path.parent
        error = write_error(folder)
        is_full = error is not None and error.errno in NO_ROOM
        if error and is_full and not self.is_in_use:
            log.error(
                "%s: the disk is full (%s). The bot carries on in reserved space. Free some space.",
                folder,
                error.strerror,
            )
        elif self.is_in_use and not error:
            log.info("%s has room again.", folder)
        self.is_in_use = is_full
        # Errors are ignored here. If one matters, the next real write meets it and reports it.
        with suppress(sqlite3.Error, OSError):
            db.execute("PRAGMA journal_mode = PERSIST")
            # A file that was truncated to nothing is left empty, so that `Database` detects it.
            if not error and self._path.stat().st_size:
                max_bytes = shutil.disk_usage(folder).free // _FREE_SPACE_DIVISOR
                _free_pages(db, min(max_bytes, _SPARE_BYTES))
                self._grow_journal(max_bytes)

    def _grow_journal(self, max_bytes: int) -> None:
        """Grow the journal to fit a transaction that changes every page of the database.

        SQLite treats a journal that starts with a zero byte as empty, so the padding is harmless.
        """
        size = self._path.stat().st_size
        handle = os.open(f"{self._path}-journal", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            journal_bytes = os.fstat(handle).st_size
            if (missing := min(max_bytes, size + size // 64) - journal_bytes) > 0:
                os.posix_fallocate(handle, journal_bytes, missing)
        finally:
            os.close(handle)


def _free_pages(db: sqlite3.Connection, wanted_bytes: int) -> None:
    """Add free pages to the database if it has under half the wanted amount."""
    query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    if db.execute(query).fetchall()[0][0] < wanted_bytes // 2:
        # Each statement is its own transaction. SQLite might never write pages that are created
        # and freed in the same transaction.
        db.execute("DROP TABLE IF EXISTS spare")
        db.execute(f"CREATE TABLE spare AS SELECT zeroblob({wanted_bytes})")
        db.execute("DROP TABLE spare")
