"""Puts the inbox's entries into the archive's tables, and deletes what has expired."""

import logging
import sqlite3
from collections.abc import Iterable

from bot.accounting.alert_record import AlertRecord, RunAnswer
from bot.accounting.ended_run import EndedRun
from bot.state.gpu_time import Charge, Charges
from bot.store.archive import alerts, ledger, runs
from bot.store.archive.inbox import Entry

log = logging.getLogger(__name__)

# An entry comes again only if the bot dies before the main database has recorded its removal.
_REMEMBERED_ENTRIES = 100_000


def file_entries(db: sqlite3.Connection, entries: Iterable[Entry]) -> None:
    """Add the entries' records. An entry that has been filed before changes nothing."""
    charges: list[Charge] = []
    for entry in entries:
        try:
            record = entry.record()
        except ValueError:
            log.error("A %.20r record cannot be read, and is left out of the archive.", entry.kind)
            continue
        match record:
            case EndedRun():
                runs.add_run(db, record)
            case AlertRecord():
                alerts.add_alert(db, record)
            case RunAnswer():
                alerts.add_answer(db, record)
            case Charges():
                query = "INSERT OR IGNORE INTO filed (id) VALUES (?)"
                if db.execute(query, (entry.id,)).rowcount:
                    charges += record.charges
    ledger.add_charges(db, charges)


def expire(db: sqlite3.Connection, before: float, now: float) -> bool:
    """Delete some of what dates from before a time. Returns whether more remains."""
    if runs.expire_runs(db, before):
        return True
    ledger.expire_gpu_time(db, before, now)
    alerts.expire_alerts(db, before)
    query = "DELETE FROM filed WHERE number < (SELECT max(number) FROM filed) - ?"
    db.execute(query, (_REMEMBERED_ENTRIES,))
    return False
