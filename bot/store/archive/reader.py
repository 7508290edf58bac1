"""The queries that the rest of the bot may make of the archive, with no SQL of its own."""

import sqlite3
from functools import partial

from bot.store.archive import alerts, ledger, runs


class ArchiveReader:
    """One consistent view of the archive. It is valid only within `Archive.read`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.find_runs = partial(runs.find_runs, db)
        self.find_by_id = partial(runs.find_by_id, db)
        self.totals_by = partial(ledger.totals_by, db)
        self.totals_by_hour = partial(ledger.totals_by_hour, db)
        self.costliest_runs = partial(ledger.costliest_runs, db)
        self.waste_of = partial(ledger.waste_of, db)
        self.waits_since = partial(alerts.waits_since, db)
        self.feedback_since = partial(alerts.feedback_since, db)
        self.troubles_since = partial(alerts.troubles_since, db)
