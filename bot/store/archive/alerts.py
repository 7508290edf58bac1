"""The archive's alerts: their waits for a person, their feedback, and nodes' troubles."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass

from bot.accounting.alert_record import AlertRecord, RunAnswer
from bot.rules.registry import GPU_FAULT, NODE_DOWN


@dataclass(frozen=True)
class Waits:
    """How long the alerts that were posted have waited for a person."""

    posted: int
    answered: int
    median_s: float | None  # of those that were answered
    longest_s: float | None
    ended_unanswered: int
    still_waiting: int
    waiting_since: float | None  # when the oldest of those was posted


@dataclass(frozen=True)
class NodeTrouble:
    """What has gone wrong on one node."""

    node: str
    gpu_faults: int
    outages: int
    runs: int  # that hung there, or failed in a way that a node can cause
    users: int  # how many people those runs belonged to


@dataclass(frozen=True)
class FeedbackTally:
    """The answers to "Was this right?" on one rule's alerts."""

    rule: str
    right: int
    wrong: int
    unanswered: int


def add_alert(db: sqlite3.Connection, alert: AlertRecord) -> None:
    times = (alert.fired_at, alert.announced_at, alert.answered_at, alert.closed_at)
    db.execute(
        """INSERT INTO alerts VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
               announced_at = excluded.announced_at, closed_at = excluded.closed_at,
               answered_at = ifnull(answered_at, excluded.answered_at),
               feedback = excluded.feedback""",
        (alert.id, alert.rule, alert.run, *times, alert.feedback),
    )
    if alert.rule == NODE_DOWN or (alert.rule == GPU_FAULT and alert.kind != "warning"):
        row = (f"alert {alert.id}", alert.node, alert.fired_at, alert.rule)
        db.execute("REPLACE INTO node_troubles VALUES (?, ?, ?, ?, NULL)", row)


def add_answer(db: sqlite3.Connection, answer: RunAnswer) -> None:
    db.execute(
        """UPDATE alerts SET answered_at = :time
           WHERE run = :run AND fired_at <= :time AND answered_at IS NULL
               AND (closed_at IS NULL OR closed_at >= :time)""",
        {"run": answer.run, "time": answer.time},
    )


def waits_since(db: sqlite3.Connection, since: float, open_ids: set[str]) -> Waits:
    """Sum up the alerts that fired from `since` on. `open_ids` are those that still fire."""
    posted = "FROM alerts WHERE fired_at >= ? AND announced_at IS NOT NULL"
    wait_s = "max(0, answered_at - announced_at)"
    query = f"SELECT count(*), count(answered_at), max({wait_s}) {posted}"
    count, answered, longest_s = db.execute(query, (since,)).fetchone()
    query = f"""SELECT avg(s) FROM (
                    SELECT {wait_s} AS s {posted} AND s IS NOT NULL ORDER BY s LIMIT ? OFFSET ?)"""
    (median_s,) = db.execute(query, (since, 2 - answered % 2, (answered - 1) // 2)).fetchone()
    query = f"SELECT id, announced_at {posted} AND answered_at IS NULL AND closed_at IS NULL"
    waiting = [at for key, at in db.execute(query, (since,)) if key in open_ids]
    ended = count - answered - len(waiting)
    oldest = min(waiting, default=None)
    return Waits(count, answered, median_s, longest_s, ended, len(waiting), oldest)


def feedback_since(db: sqlite3.Connection, since: float) -> list[FeedbackTally]:
    """Count the answers on the alerts that fired from `since` on, by rule."""
    query = """SELECT rule, sum(feedback = 'right'), sum(feedback = 'wrong'),
                      sum(feedback = 'unanswered')
               FROM alerts WHERE fired_at >= ? AND feedback IS NOT NULL
               GROUP BY rule ORDER BY rule"""
    return [FeedbackTally(*row) for row in db.execute(query, (since,))]


def troubles_since(db: sqlite3.Connection, since: float) -> Iterator[NodeTrouble]:
    query = """SELECT node, sum(kind = ?), sum(kind = ?), sum(kind = 'run'), count(DISTINCT user)
               FROM node_troubles INDEXED BY node_troubles_by_time WHERE time >= ? GROUP BY node"""
    return (NodeTrouble(*row) for row in db.execute(query, (GPU_FAULT, NODE_DOWN, since)))


def expire_alerts(db: sqlite3.Connection, before: float) -> None:
    db.execute("DELETE FROM alerts WHERE fired_at < ?", (before,))
    db.execute("DELETE FROM node_troubles WHERE time < ?", (before,))
