"""Opens the store at start-up: checks every row, upgrades the schema and rejects bad rows.

An upgrade is made on a copy in memory, which then replaces the file's contents in one transaction.
The file is therefore untouched if the upgrade fails, or if the file has to be set aside.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from bot.state.node import Node
from bot.state.run import Run
from bot.store.connection import Database
from bot.store.database import (
    open_without_upgrading,
    set_aside,
    setting_aside_if_damaged,
    stored_version,
    upgrade,
)
from bot.store.records import Store
from bot.store.rejected_rows import export_rejected_rows, log_rejected_rows, reject_rows
from bot.store.row_checks import Row, find_malformed_rows, find_unreadable_rows
from bot.store.schema import latest_version

# If one of these tables has several rows and none is readable, the fault lies in the file or in a
# migration rather than in a row. The whole file is then kept for inspection.
_CORE_TABLES = ("nodes", "runs", "alerts", "messages")
# After such a fault, whatever the collectors and Slack can supply again is not trusted.
_RELEARNT_TABLES = ("nodes", "runs", "channels")
_AFTER_CARRYING_OVER = (
    "nodes and runs are learnt again, and open alerts may be posted again. "
    "Mutes, links and the other readable records are carried over."
)


@contextmanager
def open_store(state_dir: Path) -> Iterator[Store]:
    """Open the state folder's store, in which every row is known to load. Raises `StateError`."""
    with open_without_upgrading(state_dir) as database:
        repaired: sqlite3.Connection | None = None
        rejected: list[Row] = []
        decoded: list[Node | Run] = []
        is_sound = False
        with setting_aside_if_damaged(database):
            is_outdated = stored_version(database) < latest_version()
            if not is_outdated:
                rejected = find_unreadable_rows(database.connection, decoded)
                is_sound = not rejected
            if is_outdated or _wholly_unreadable_table(database.connection, rejected):
                repaired, rejected = _repaired_copy(database)
        database.reserve_space()  # before any write, so that a full disk can use the reserve
        if repaired:
            database.replace_contents(repaired)
        elif rejected:
            reject_rows(database, rejected)  # in place, which needs far less room than a copy
        log_rejected_rows(rejected, state_dir)
        export_rejected_rows(database)
        store = Store(database, tuple(decoded) if is_sound else ())
        decoded.clear()  # or this generator would keep every loaded run in memory for good
        with closing(store.archive):
            yield store


def _repaired_copy(database: Database) -> tuple[sqlite3.Connection, list[Row]]:
    """Return an upgraded copy without the bad rows, and the rows to report.

    If a whole table is unreadable, the file is also set aside.
    """
    copy = database.copy_to_memory()
    try:
        # Rows are decoded only after the upgrade, because a migration may rewrite their JSON.
        # Before it, only the rows that would make the migration itself fail are removed.
        malformed = []
        if stored_version(database) < latest_version():
            malformed = find_malformed_rows(copy)
            reject_rows(copy, malformed)
            upgrade(copy, database.path)
        unreadable = find_unreadable_rows(copy)
        table = _wholly_unreadable_table(copy, unreadable, already_removed=malformed)
        reject_rows(copy, unreadable)
        if table is None:
            return copy, malformed + unreadable
        with copy:
            for name in _RELEARNT_TABLES:
                copy.execute(f"DELETE FROM {name}")
        set_aside(database, f"no row of its {table} table can be read", _AFTER_CARRYING_OVER)
        return copy, []  # setting the file aside has been logged, and that covers its rows
    except BaseException:
        copy.close()
        raise


def _wholly_unreadable_table(
    db: sqlite3.Connection, unreadable: Sequence[Row], already_removed: Sequence[Row] = ()
) -> str | None:
    """Return a core table that had several rows, none of them readable."""
    bad = Counter(row.table for row in unreadable if not row.is_orphan)
    removed = Counter(row.table for row in already_removed)
    for table in _CORE_TABLES:
        if bad[table] + removed[table] > 1:
            (present,) = db.execute(f"SELECT count(*) FROM {table}").fetchone()
            if bad[table] == present:
                return table
    return None
