"""Measure memory and database size at 100,000 short runs a month, over 45 simulated days.

That is longer than the database's retention.
Run it from the repository's root: python -m benchmarks.month
"""

import os
import tempfile
from pathlib import Path

from benchmarks import measure
from bot.store.database import open_database
from tests.support.churn import Churn

with tempfile.TemporaryDirectory() as folder, open_database(Path(folder)) as database:
    churn = Churn(database, runs_per_day=100_000 / 30)
    for day in range(5, 50, 5):
        churn.play(days=5)
        file_mib = (Path(folder) / "gpuward.db").stat().st_size / 2**20
        print(
            f"day {day}: {measure.rss_mib(os.getpid()):.1f} MiB of memory, "
            f"{churn.entries().total():,} entries, {file_mib:.1f} MiB on disk\n"
            f"  so far {dict(churn.seen)}\n  rows {churn.rows()}"
        )
