"""Moves unreadable rows out of the database and into `rejected-rows.jsonl`.

A row first moves to a holding table, together with its removal. The table is dropped only once the
file is safely on disk. If the file cannot be written, the rows stay in the holding table until a
later start, where nothing reads or overwrites them. The table exists only while it holds rows, so
it is not part of the schema.
"""

import json
import logging
import math
import os
import sqlite3
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bot.store.connection import Database
from bot.store.row_checks import Row

log = logging.getLogger(__name__)

REJECTED_ROWS = "rejected-rows.jsonl"


def reject_rows(db: Database | sqlite3.Connection, rows: Iterable[Row]) -> None:
    """Move the rows to the holding table. A board that is readable in part keeps that part."""
    with db:
        for row in rows:
            db.execute("CREATE TABLE IF NOT EXISTS rejected_rows (line TEXT NOT NULL)")
            db.execute("INSERT INTO rejected_rows VALUES (?)", (_to_line(row),))
            if row.remainder is None:
                db.execute(f"DELETE FROM {row.table} WHERE rowid = ?", (row.rowid,))
            else:
                db.execute("UPDATE board SET state = ?", (row.remainder,))


def log_rejected_rows(rows: Iterable[Row], state_dir: Path) -> None:
    """Log each row's table and key. Its contents may hold users' commands, and are not logged."""
    for row in rows:
        if row.is_orphan:
            problem = "is on a node that cannot be read"
        elif row.bad_entries:
            problem = f"has entries that cannot be read ({', '.join(row.bad_entries)})"
        else:
            problem = "cannot be read"
        log.error(
            "Row %.200r of the database's %s table %s. The rest is loaded. See %s for the row.",
            row.key,
            row.table,
            problem,
            state_dir / REJECTED_ROWS,
        )


def export_rejected_rows(database: Database) -> None:
    """Append the holding table to the file and drop the table, if there is one."""
    if not database.inspect("SELECT 1 FROM sqlite_master WHERE name = 'rejected_rows'"):
        return
    path = database.path.with_name(REJECTED_ROWS)
    lines = database.inspect("SELECT CAST(line AS BLOB) FROM rejected_rows ORDER BY rowid")
    try:
        _append_durably(path, b"".join(line + b"\n" for (line,) in lines))
    except OSError as error:
        log.warning(
            "Cannot write to %s: %s. The rejected rows stay in the database's rejected_rows "
            "table, and the bot tries again when it next starts.",
            path,
            error.strerror,
        )
        return
    with database:
        database.execute("DROP TABLE rejected_rows")


def _to_line(row: Row) -> str:
    """Return the row as JSON. A byte that is not UTF-8 becomes an escape from U+DC80 to U+DCFF."""
    key = [_to_json(part) for part in row.key] if isinstance(row.key, list) else _to_json(row.key)
    columns = {name: _to_json(value) for name, value in row.columns.items()}
    line = {"time": time.time(), "table": row.table, "key": key, "columns": columns}
    if row.bad_entries:
        line["bad_entries"] = row.bad_entries
    return json.dumps(line)


def _to_json(value: object) -> object:
    """Wrap the two kinds of SQLite value that JSON lacks: BLOBs and infinities."""
    if isinstance(value, bytes):
        return {"blob": value.hex()}
    if isinstance(value, float) and math.isinf(value):
        return {"real": str(value)}
    return value


def _append_durably(path: Path, data: bytes) -> None:
    """Append to a private file and sync it. A failed write is undone."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        size = os.fstat(descriptor).st_size
        if size and os.pread(descriptor, 1, size - 1) != b"\n":
            data = b"\n" + data  # a crash left half a line
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
        except OSError:
            os.ftruncate(descriptor, size)
            raise
    finally:
        os.close(descriptor)
    # A new file survives a power cut only once its folder is synced too.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems cannot sync a folder
            os.fsync(folder)
    finally:
        os.close(folder)
