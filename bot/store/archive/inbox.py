"""The main database's queue of records that are on their way to the archive.

A record joins the queue in the transaction that stores the change behind it, and leaves once the
archive has it. A crash in between only makes the archive see it twice, which has no effect.
"""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace

from bot.accounting.alert_record import AlertRecord, RunAnswer, alert_record
from bot.accounting.ended_run import EndedRun, record_of
from bot.alerts.alert import Alert
from bot.state.gpu_time import Charges
from bot.state.run import Run
from bot.store.codec import decode, encode
from bot.store.connection import Database
from collectors.host.masking import mask

Record = EndedRun | AlertRecord | RunAnswer | Charges

# The kinds are stored, so they never change.
KINDS: dict[type, str] = {
    EndedRun: "run",
    AlertRecord: "alert",
    RunAnswer: "answer",
    Charges: "charges",
}


@dataclass(frozen=True)
class Entry:
    """One row of the queue, as it is stored."""

    id: str
    kind: str
    text: bytes

    def record(self) -> Record | None:
        """Decode the record. Raises `ValueError`. A row from the first schema may hold none."""
        if self.kind in ("run_v1", "alert_v1"):
            return _carried_over(self)
        for record_type, kind in KINDS.items():
            if kind == self.kind:
                record: Record = decode(record_type, self.text.decode())
                return record
        raise ValueError("its kind is unknown")


def _carried_over(entry: Entry) -> Record | None:
    try:
        if entry.kind == "alert_v1":
            record = alert_record(decode(Alert, entry.text.decode()))
            return record and replace(record, announced_at=None)
        run = decode(Run, entry.text.decode())
    except ValueError:
        return None  # the row that this is a copy of has been reported as unreadable
    # The release that stored the run recognised fewer secrets.
    run.name, run.command = mask(run.name), mask(run.command)
    if run.last_error:
        run.last_error.text = mask(run.last_error.text)
    return record_of(run)


class Inbox:
    """The queue's table."""

    def __init__(self, connection: Database) -> None:
        self._db = connection

    def put(self, record: Record) -> None:
        """Add a record. Call this inside a transaction."""
        row = (uuid.uuid4().hex, KINDS[type(record)], encode(record))
        self._db.execute("INSERT INTO archive_inbox VALUES (?, ?, ?)", row)

    def oldest(self, most: int) -> dict[int, Entry]:
        """Return the first entries, by rowid. Each value is read as bytes, which cannot fail."""
        columns = ", ".join(f"CAST(ifnull({c}, '') AS BLOB)" for c in ("id", "kind", "record"))
        query = f"SELECT rowid, {columns} FROM archive_inbox ORDER BY rowid LIMIT ?"
        return {
            rowid: Entry(key.decode(errors="replace"), kind.decode(errors="replace"), text)
            for rowid, key, kind, text in self._db.execute(query, (most,))
        }

    def remove(self, entries: Iterable[tuple[int, Entry]]) -> None:
        # The record is compared too, since a database that was replaced numbers its rows afresh.
        query = "DELETE FROM archive_inbox WHERE rowid = ? AND CAST(ifnull(record, '') AS BLOB) = ?"
        with self._db:
            self._db.executemany(query, ((rowid, entry.text) for rowid, entry in entries))
