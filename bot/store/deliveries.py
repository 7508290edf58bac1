"""The receivers' outbox: the alerts that each `[[receivers]]` entry has, and what it is owed."""

import json
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from bot.config import Severity
from bot.store.connection import Database

# "expired" ends an alert that cannot recover, such as one about a run that has crashed.
AlertEvent = Literal["fired", "updated", "acknowledged", "resolved", "expired"]


@dataclass(frozen=True)
class OutgoingAlert:
    """An alert as a receiver is told of it, in plain text of a limited size. It is stored."""

    id: str  # alerts that share one notification, as in a storm, share this id
    rule: str
    severity: Severity
    nodes: tuple[str, ...]
    title: str
    fired_at: float
    kind: str = ""
    run: str | None = None
    user: str | None = None
    lines: tuple[str, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()
    acknowledged_by: str | None = None
    ended_at: float | None = None
    ending: str = ""
    recovered: bool = False  # it has ended, and not because its run has failed


@dataclass(frozen=True)
class Delivery:
    """One change to an alert, which waits for one receiver."""

    id: str
    event: AlertEvent
    queued_at: float
    alert: OutgoingAlert


_ALERT = TypeAdapter(OutgoingAlert)


def decode_outgoing(text: str) -> OutgoingAlert:
    """Parse a stored alert. Raises `ValueError` if it is unreadable."""
    alert = _ALERT.validate_json(text)
    if not alert.nodes:
        raise ValueError("an alert is on no node")
    return alert


def _encode(alert: OutgoingAlert) -> str:
    return _ALERT.dump_json(alert).decode()


class Deliveries:
    """The two tables of the receivers' outbox. They know a receiver only by its name.

    Call the methods that write inside a transaction, except for `remove`.
    """

    def __init__(self, connection: Database) -> None:
        self._db = connection

    def transaction(self) -> Database:
        """Return a context manager whose block is one transaction."""
        return self._db

    # The alerts that a receiver has been told of, or soon will be, and that have not ended

    def open_alert(self, receiver: str, alert_id: str) -> OutgoingAlert | None:
        query = "SELECT state FROM receiver_alerts WHERE receiver = ? AND alert_id = ?"
        row = self._db.execute(query, (receiver, alert_id)).fetchone()
        return decode_outgoing(row[0]) if row else None

    def open_alerts(self, receiver: str) -> dict[str, OutgoingAlert]:
        """Return the receiver's open alerts, by the ids that they have in the engine."""
        query = "SELECT alert_id, state FROM receiver_alerts WHERE receiver = ?"
        return {key: decode_outgoing(state) for key, state in self._db.execute(query, (receiver,))}

    def is_open(self, receiver: str, outgoing_id: str) -> bool:
        """Return whether any open alert has this `OutgoingAlert.id`."""
        query = "SELECT 1 FROM receiver_alerts WHERE receiver = ? AND outgoing_id = ? LIMIT 1"
        return self._db.execute(query, (receiver, outgoing_id)).fetchone() is not None

    def keep_open(self, receiver: str, alert_id: str, alert: OutgoingAlert) -> None:
        row = (receiver, alert_id, alert.id, _encode(alert))
        self._db.execute("REPLACE INTO receiver_alerts VALUES (?, ?, ?, ?)", row)

    def close(self, receiver: str, alert_id: str) -> None:
        query = "DELETE FROM receiver_alerts WHERE receiver = ? AND alert_id = ?"
        self._db.execute(query, (receiver, alert_id))

    # The queue

    def put(self, receiver: str, event: AlertEvent, alert: OutgoingAlert, now: float) -> None:
        row = (uuid.uuid4().hex, receiver, alert.id, event, now, _encode(alert))
        self._db.execute("INSERT INTO deliveries VALUES (?, ?, ?, ?, ?, ?)", row)

    def revise(self, receiver: str, alert: OutgoingAlert) -> None:
        """Bring the alert's first notification up to date, if that is still waiting."""
        self._db.execute(
            """UPDATE deliveries SET state = ? WHERE receiver = ? AND outgoing_id = ?
               AND event = 'fired' AND json_extract(state, '$.fired_at') = ?""",
            (_encode(alert), receiver, alert.id, alert.fired_at),
        )

    def oldest(self, receiver: str, most: int, skipping: Collection[str] = ()) -> list[Delivery]:
        """Return the first deliveries, without those whose `OutgoingAlert.id` is in `skipping`."""
        rows = self._db.execute(
            """SELECT id, event, queued_at, state FROM deliveries WHERE receiver = ?
               AND outgoing_id NOT IN (SELECT value FROM json_each(?)) ORDER BY rowid LIMIT ?""",
            (receiver, json.dumps(list(skipping)), most),
        )
        return [Delivery(key, event, at, decode_outgoing(state)) for key, event, at, state in rows]

    def backlog(self, receiver: str) -> tuple[int, float | None]:
        """Return the number of waiting deliveries, and the time at which the first was queued."""
        query = "SELECT count(*), min(queued_at) FROM deliveries WHERE receiver = ?"
        count, since = self._db.execute(query, (receiver,)).fetchone()
        return count, since

    def remove(self, deliveries: Collection[Delivery]) -> None:
        with self._db:
            keys = ((each.id,) for each in deliveries)
            self._db.executemany("DELETE FROM deliveries WHERE id = ?", keys)

    def forget_before(self, time: float) -> None:
        """Delete old deliveries, and what is left of receivers that are no longer configured."""
        self._db.execute("DELETE FROM deliveries WHERE queued_at < ?", (time,))
        self._db.execute(
            "DELETE FROM receiver_alerts WHERE alert_id NOT IN (SELECT id FROM alerts)"
        )
