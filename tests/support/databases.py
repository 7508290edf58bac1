"""Reads and edits a bot's database from outside, as an administrator would."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

VERSION_1 = Path(__file__).parents[1] / "fixtures/database-1.sql"
TABLES = ("nodes", "runs", "alerts", "cancels", "messages", "audit", "board", "usage", "channels")


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def query(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def row_counts(path):
    return {table: query(path, f"SELECT count(*) FROM {table}")[0][0] for table in TABLES}


def rejected_rows(path):
    """The lines of the file of rejected rows that is beside the database at `path`."""
    lines = path.with_name("rejected-rows.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
