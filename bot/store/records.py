"""Storing what the engine decides and knows."""

from collections.abc import Collection, Iterable
from dataclasses import astuple
from itertools import islice, starmap
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

from bot.alerts.alert import Alert, AlertChange
from bot.alerts.board import Board
from bot.alerts.herald import SAME_THREAD_S
from bot.cancel.record import AuditEntry, Cancel
from bot.cards import Notice
from bot.engine import Change, Memory
from bot.state.cluster import Cluster
from bot.state.node import Node
from bot.state.run import Run
from bot.state.usage import Meter, Usage
from bot.store.connection import Database
from bot.store.messages import Messages
from collectors.units import DAY, HOUR

T = TypeVar("T")

_RETENTION_S = 30 * DAY
_AUDIT_RETENTION_S = 365 * DAY
# A dataclass takes its settings from what holds it, hence the tuples. A loss can be NaN.
_CODECS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(tuple[kind], config=ConfigDict(ser_json_inf_nan="strings"))  # type: ignore[valid-type]
    for kind in (Node, Run, Alert, Cancel, Board)
}


def _encode(value: object) -> str:
    return _CODECS[type(value)].dump_json((value,))[1:-1].decode()


class Store:
    def __init__(self, connection: Database) -> None:
        self._db = connection
        self.messages = Messages(connection)

    @property
    def is_in_trouble(self) -> bool:
        return self._db.is_in_trouble

    def load(self) -> Memory:
        """Raises `ValueError` if a row makes no sense."""
        newest = "(SELECT max(closed_at) FROM alerts)"
        lately = f"closed_at IS NULL OR closed_at > {newest} - {SAME_THREAD_S}"
        runs = self._read(Run, "SELECT state FROM runs")
        alerts = self._read(Alert, f"SELECT state FROM alerts WHERE {lately}")
        if not all(run.parts for run in runs) or not all(each.subject.nodes for each in alerts):
            raise ValueError("a run or an alert is on no node")
        return Memory(
            nodes=self._read(Node, "SELECT state FROM nodes"),
            runs=runs,
            alerts=alerts,
            cancels=self._read(Cancel, "SELECT state FROM cancels"),
            board=next(iter(self._read(Board, "SELECT state FROM board")), Board()),
        )

    def commit(self, changes: Iterable[Change], cluster: Cluster, now: float) -> None:
        """One transaction, so that no change is ever stored without its notice or its run."""
        board = None
        runs: set[str | None] = set()
        nodes: set[str] = set()
        with self._db:
            for change in changes:
                if isinstance(change, Notice):
                    self.messages.put(change, now)
                elif isinstance(change, Cancel):
                    closed_at = now if change.stage == "done" else None
                    row = (change.id, closed_at, _encode(change))
                    self._db.execute("REPLACE INTO cancels VALUES (?, ?, ?)", row)
                    runs.add(change.run)
                    nodes.update(target.node for target in change.targets)
                elif isinstance(change, Run):
                    runs.add(change.id)
                    nodes.update(change.nodes)
                elif isinstance(change, Board):
                    board = change
                elif isinstance(change, AuditEntry):
                    self._db.execute("INSERT INTO audit VALUES (?, ?, ?, ?, ?)", astuple(change))
                elif isinstance(change, AlertChange):
                    alert = change.alert
                    row = (alert.id, alert.resolved_at, _encode(alert))
                    self._db.execute("REPLACE INTO alerts VALUES (?, ?, ?)", row)
                    runs.add(alert.subject.run)
                    nodes.update(alert.subject.nodes)
            self._save_subjects(cluster, nodes, runs)
            if board:
                self._db.execute("REPLACE INTO board VALUES (1, ?)", (_encode(board),))

    def snapshot(self, cluster: Cluster, now: float) -> None:
        """Store every node and run, and forget what is past its time."""
        with self._db:
            self._save(cluster, cluster.nodes, cluster.runs.values())
        self.tidy(cluster)
        self.expire(now)

    def save_nodes(self, cluster: Cluster, names: Collection[str]) -> None:
        """A part of a snapshot."""
        with self._db:
            self._save_subjects(cluster, names)

    def tidy(self, cluster: Cluster) -> None:
        """Add up the usage, and forget the nodes and runs that the cluster has forgotten."""
        with self._db:
            for table, key, kept in (
                ("nodes", "name", cluster.nodes),
                ("runs", "id", cluster.runs),
            ):
                stored = self._db.execute(f"SELECT {key} FROM {table}")
                gone = [row for row in stored if row[0] not in kept]
                self._db.executemany(f"DELETE FROM {table} WHERE {key} = ?", gone)
            self._db.executemany(
                """INSERT INTO usage VALUES (?, ?, ?, ?) ON CONFLICT (hour, user) DO UPDATE
                   SET held_s = held_s + excluded.held_s, idle_s = idle_s + excluded.idle_s""",
                ((*key, u.held_s, u.idle_s) for key, u in cluster.meter.unstored.items()),
            )
        cluster.meter.unstored.clear()

    def expire(self, now: float) -> None:
        """Forget what is past its time. It reads whole tables."""
        with self._db:
            self._db.execute("DELETE FROM alerts WHERE closed_at < ?", (now - _RETENTION_S,))
            self._db.execute("DELETE FROM cancels WHERE closed_at < ?", (now - _RETENTION_S,))
            self._db.execute("DELETE FROM audit WHERE time < ?", (now - _AUDIT_RETENTION_S,))
            self._db.execute(
                "DELETE FROM usage WHERE hour < ?", ((now - _AUDIT_RETENTION_S) / HOUR,)
            )
            self.messages.forget_before(now - _RETENTION_S)

    def usage(self, since: float, meter: Meter) -> dict[str, Usage]:
        """By user, from the start of that hour."""
        query = "SELECT user, sum(held_s), sum(idle_s) FROM usage WHERE hour >= ? GROUP BY user"
        found = {user: Usage(*sums) for user, *sums in self._db.execute(query, (since // HOUR,))}
        for (hour, user), more in meter.unstored.items():
            if hour >= since // HOUR:
                total = found.setdefault(user, Usage())
                total.held_s, total.idle_s = total.held_s + more.held_s, total.idle_s + more.idle_s
        return found

    def audit(self, people: Collection[str] | None, most: int) -> list[AuditEntry]:
        """The newest entries; with `people`, only those by them or about their runs."""
        entries = starmap(AuditEntry, self._db.execute("SELECT * FROM audit ORDER BY rowid DESC"))
        theirs = (e for e in entries if people is None or e.who in people or e.owner in people)
        return list(islice(theirs, most))

    def _save_subjects(
        self, cluster: Cluster, names: Collection[str], run_ids: Iterable[str | None] = ()
    ) -> None:
        """The nodes' other runs too: a node's record says which events have been applied."""
        keys = cluster.unconcluded_on(names)
        keys.update(key for key in run_ids if key in cluster.runs)
        self._save(cluster, names, [cluster.runs[key] for key in keys])

    def _save(self, cluster: Cluster, names: Iterable[str], runs: Collection[Run]) -> None:
        names = set(names)
        # A run cannot be restored without every one of its nodes.
        others = {name for run in runs for name in run.nodes} - names
        query = "SELECT 1 FROM nodes WHERE name = ?"
        names |= {name for name in others if not self._db.execute(query, (name,)).fetchone()}
        nodes = (cluster.nodes[name] for name in sorted(names) if name in cluster.nodes)
        self._db.executemany(
            "REPLACE INTO nodes VALUES (?, ?)", ((n.name, _encode(n)) for n in nodes)
        )
        self._db.executemany("REPLACE INTO runs VALUES (?, ?)", ((r.id, _encode(r)) for r in runs))

    def _read(self, kind: type[T], query: str) -> list[T]:
        return [
            _CODECS[kind].validate_json(f"[{state}]")[0] for (state,) in self._db.execute(query)
        ]
