"""The archive's ended runs, and the index by which they are found.

Each run is listed under several *terms*, such as its owner or one of its nodes, in the order of its
end. A page of any one term is therefore one range of the index, however many runs are stored.
"""

import hashlib
import heapq
import math
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from bot.accounting.ended_run import EndedRun
from bot.store.codec import decode, encode

Field = Literal["all", "user", "node", "name", "job", "outcome", "id", "part", "pid"]
Term = tuple[Field, str]
Position = tuple[float, int]  # a run's end, and the number of its row

EVERY_RUN: Term = ("all", "")

_CASELESS: tuple[Field, ...] = ("node", "name", "job", "id")
# With several filters, a page ends after this many runs have been examined, to bound its time.
_MAX_EXAMINED = 10_000
_EXPIRED_AT_ONCE = 200
# Errors that a node can cause, as opposed to those that only the program can.
_NODE_ERRORS = ("nccl", "cuda_error", "SIGBUS", "SIGILL")


@dataclass(frozen=True)
class RunQuery:
    """A request for one page of ended runs, newest first."""

    any_of: tuple[Term, ...] = (EVERY_RUN,)
    all_of: tuple[Term, ...] = ()
    since: float = 0.0  # the earliest end
    before: Position = (math.inf, 0)  # where the previous page stopped
    limit: int = 100


@dataclass(frozen=True)
class RunPage:
    """Ended runs, newest first. If `next` is set, there may be more after that position."""

    runs: list[EndedRun]
    next: Position | None = None


def add_run(db: sqlite3.Connection, run: EndedRun) -> None:
    """Store a run, in place of any earlier record of the same run."""
    for old_seq, earlier in _records_since(
        db, ("part", run.part), min(run.started, run.ended_at) - 1
    ):
        if earlier.is_same_run(run.part, run.started):
            _delete(db, old_seq, earlier)
    seq = db.execute("INSERT INTO runs (record) VALUES (?)", (encode(run, brief=True),)).lastrowid
    rows = ((key, run.ended_at, seq) for key in _keys_of(run))
    db.executemany("INSERT INTO terms VALUES (?, ?, ?)", rows)
    if run.gpu_s.get("hung") or (run.outcome == "failed" and run.cause in _NODE_ERRORS):
        troubles = ((f"run {seq}", node, run.ended_at, run.user) for node in run.nodes)
        db.executemany("REPLACE INTO node_troubles VALUES (?, ?, ?, 'run', ?)", troubles)


def find_runs(db: sqlite3.Connection, query: RunQuery) -> RunPage:
    """Return one page. A row that cannot be read is left out."""
    in_order = """SELECT ended_at, seq FROM terms
                  WHERE term = ? AND ended_at >= ? AND (ended_at, seq) < (?, ?)
                  ORDER BY ended_at DESC, seq DESC"""
    has_term = "SELECT 1 FROM terms WHERE term = ? AND ended_at = ? AND seq = ?"
    required = [_key(term) for term in query.all_of]
    runs: list[EndedRun] = []
    last = query.before
    with ExitStack() as stack:
        lists = [
            stack.enter_context(closing(db.execute(in_order, (_key(term), query.since, *last))))
            for term in query.any_of
        ]
        for examined, (position, _) in enumerate(groupby(heapq.merge(*lists, reverse=True))):
            if examined == _MAX_EXAMINED:
                return RunPage(runs, last)
            if all(db.execute(has_term, (key, *position)).fetchone() for key in required):
                if len(runs) == query.limit:
                    return RunPage(runs, last)
                if run := _read(db, position[1]):
                    runs.append(run)
            last = position
    return RunPage(runs)


def find_by_id(db: sqlite3.Connection, run_id: str, started: float) -> EndedRun | None:
    """Return the record of the run that had this id and start."""
    records = _records_since(db, ("id", run_id), started - 1)
    return next((run for _, run in records if abs(run.started - started) <= 1), None)


def expire_runs(db: sqlite3.Connection, before: float) -> bool:
    """Delete some of the runs that ended before a time. Returns whether more remain."""
    query = "SELECT ended_at, seq FROM terms WHERE term = ? AND ended_at < ? LIMIT ?"
    old = db.execute(query, (_key(EVERY_RUN), before, _EXPIRED_AT_ONCE)).fetchall()
    for ended_at, seq in old:
        if run := _read(db, seq):
            _delete(db, seq, run)
        # An unreadable row does not tell its other terms. They stay, and match nothing.
        db.execute("DELETE FROM runs WHERE seq = ?", (seq,))
        _delete_terms(db, {_key(EVERY_RUN)}, ended_at, seq)
    return len(old) == _EXPIRED_AT_ONCE


def _records_since(
    db: sqlite3.Connection, term: Term, since: float
) -> Iterator[tuple[int, EndedRun]]:
    """Yield the first few runs with this term that ended from `since` on."""
    query = "SELECT seq FROM terms WHERE term = ? AND ended_at >= ? ORDER BY ended_at LIMIT 20"
    for (seq,) in db.execute(query, (_key(term), since)).fetchall():
        if run := _read(db, seq):
            yield seq, run


def _read(db: sqlite3.Connection, seq: int) -> EndedRun | None:
    row = db.execute("SELECT record FROM runs WHERE seq = ?", (seq,)).fetchone()
    try:
        return decode(EndedRun, row[0]) if row else None
    except ValueError:
        return None


def _delete(db: sqlite3.Connection, seq: int, run: EndedRun) -> None:
    db.execute("DELETE FROM runs WHERE seq = ?", (seq,))
    db.execute("DELETE FROM node_troubles WHERE source = ?", (f"run {seq}",))
    _delete_terms(db, _keys_of(run), run.ended_at, seq)


def _delete_terms(db: sqlite3.Connection, keys: set[int], ended_at: float, seq: int) -> None:
    query = "DELETE FROM terms WHERE term = ? AND ended_at = ? AND seq = ?"
    db.executemany(query, ((key, ended_at, seq) for key in keys))


def _keys_of(run: EndedRun) -> set[int]:
    terms: list[Term] = [EVERY_RUN, ("name", run.name), ("id", run.id), ("part", run.part)]
    terms += [("name", run.display_name), ("outcome", run.outcome), ("outcome", run.ending)]
    terms += [("node", node) for node in run.nodes]
    terms += [("pid", str(pid)) for pid in run.pids]
    if run.user:
        terms.append(("user", run.user))
    if run.job:
        terms.append(("job", run.job))
    return set(map(_key, terms))


def _key(term: Term) -> int:
    field, value = term
    text = f"{field} {value.casefold() if field in _CASELESS else value}"
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
