"""Stores and loads engine state: nodes, runs, alerts, cancels, the board, usage and audit."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from itertools import islice, starmap
from typing import TypeVar

from bot.accounting.alert_record import alert_record, answer_in
from bot.accounting.ended_run import EndedRun
from bot.alerts.alert import Alert, AlertChange
from bot.alerts.authors import is_named_by
from bot.alerts.board import Board
from bot.alerts.notifier import SAME_THREAD_S
from bot.cancel.record import AuditEntry, Cancel
from bot.engine import Change, EngineState
from bot.state.cluster import Cluster
from bot.state.gpu_time import Charges
from bot.state.node import Node
from bot.state.run import Run
from bot.state.usage import Usage, UsageMeter, usage_by_hour
from bot.store.archive.archive import Archive
from bot.store.codec import decode, encode
from bot.store.connection import Database
from bot.store.deliveries import Deliveries
from bot.store.messages import Messages
from bot.text.cards import Notice
from collectors.common.units import DAY, HOUR

T = TypeVar("T")

_RETENTION_S = 30 * DAY  # for messages, deliveries, closed alerts and finished cancels
_AUDIT_RETENTION_S = 365 * DAY  # for audit entries and usage
# It takes too long to store a run that has more parts with each of its nodes, or all of its
# nodes with each of its changes.
_MAX_PARTS_STORED_TOGETHER = 32
_NODES_PER_TRANSACTION = 512


class Store:
    """The engine's state and the outbox, kept in the database."""

    def __init__(self, connection: Database, decoded: Sequence[Node | Run] = ()) -> None:
        """`decoded` is every stored node and run, if the caller has already read them."""
        self._db, self._decoded = connection, decoded
        self._cancel_stages: dict[str, str] = {}  # as stored, for each cancel that is not done
        self.messages = Messages(connection)
        self.deliveries = Deliveries(connection)
        self.archive = Archive(connection)
        # Called with each change to an alert and the time, inside the transaction that stores it.
        self.on_alert_change: Callable[[AlertChange, float], None] | None = None

    @property
    def is_degraded(self) -> bool:
        """Whether the disk is full or is refusing writes."""
        return self._db.is_degraded

    def load(self) -> EngineState:
        """Return the stored state, with the open alerts and the most recently closed alerts.

        Raises `ValueError` for an unreadable row. `open_store` has already removed any such row.
        """
        newest = "(SELECT max(closed_at) FROM alerts)"
        is_recent = f"closed_at IS NULL OR closed_at > {newest} - {SAME_THREAD_S}"
        decoded, self._decoded = self._decoded, ()
        nodes = [record for record in decoded if isinstance(record, Node)]
        runs = [record for record in decoded if isinstance(record, Run)]
        return EngineState(
            nodes=nodes or self._read(Node, "SELECT state FROM nodes"),
            runs=runs or self._read(Run, "SELECT state FROM runs"),
            alerts=self._read(Alert, f"SELECT state FROM alerts WHERE {is_recent}"),
            cancels=self._read(Cancel, "SELECT state FROM cancels"),
            board=next(iter(self._read(Board, "SELECT state FROM board")), Board()),
        )

    def alert(self, alert_id: str) -> Alert | None:
        """Return a stored alert, which may have closed up to a month ago."""
        row = self._db.execute("SELECT state FROM alerts WHERE id = ?", (alert_id,)).fetchone()
        return decode(Alert, row[0]) if row else None

    def commit(self, changes: Iterable[Change], cluster: Cluster, now: float) -> None:
        """Store the changes in one transaction, so none is stored without its notice or run."""
        board = None
        runs: set[str | None] = set()
        nodes: set[str] = set()
        cancels: dict[str, Cancel] = {}  # a cancel changes with the answer of each of its nodes
        changed_runs: dict[str, Run] = {}
        with self._transaction(cluster) as saved:
            for change in changes:
                if isinstance(change, Notice):
                    self.messages.put(change, now)
                elif isinstance(change, Cancel):
                    cancels[change.id] = change
                elif isinstance(change, EndedRun):
                    self.archive.inbox.put(change)
                elif isinstance(change, Run):
                    changed_runs[change.id] = change
                elif isinstance(change, Node):
                    nodes.add(change.name)
                elif isinstance(change, Board):
                    board = change
                elif isinstance(change, AuditEntry):
                    self._db.execute("INSERT INTO audit VALUES (?, ?, ?, ?, ?)", astuple(change))
                elif isinstance(change, AlertChange):
                    alert = change.alert
                    row = (alert.id, alert.resolved_at, encode(alert))
                    self._db.execute("REPLACE INTO alerts VALUES (?, ?, ?)", row)
                    runs.add(alert.subject.run)
                    if len(alert.subject.nodes) <= _MAX_PARTS_STORED_TOGETHER:
                        nodes.update(alert.subject.nodes)
                    if record := alert_record(alert):
                        self.archive.inbox.put(record)
                    if self.on_alert_change:
                        self.on_alert_change(change, now)
            for run in changed_runs.values():
                runs.add(run.id)
                if run.ended_at is not None or not _is_wide(run):
                    nodes.update(run.nodes)
            for cancel in cancels.values():
                self._put_cancel(cancel, now)
                if len(cancel.targets) <= _MAX_PARTS_STORED_TOGETHER:
                    runs.add(cancel.run)
                    nodes.update(target.node for target in cancel.targets)
                elif self._cancel_stages.get(cancel.id) != cancel.stage:
                    runs.add(cancel.run)
            saved |= self._save_subjects(cluster, nodes, runs)
            if board:
                self._db.execute("REPLACE INTO board VALUES (1, ?)", (encode(board),))
        for cancel in cancels.values():
            self._cancel_stages[cancel.id] = cancel.stage
            if cancel.stage == "done":
                del self._cancel_stages[cancel.id]

    def snapshot(self, cluster: Cluster, now: float) -> None:
        """Store every node and run, then `prune` and `expire`."""
        self.save_all(cluster, list(cluster.nodes), now)

    def save_all(self, cluster: Cluster, names: Sequence[str], now: float) -> None:
        """Like `snapshot`, given the names of all nodes in the order in which to store them.

        A large cluster takes several transactions. That bounds the memory, and keeps what has been
        stored if the bot is killed meanwhile.
        """
        stored_runs: set[str] = set()
        for start in range(0, len(names), _NODES_PER_TRANSACTION):
            part = names[start : start + _NODES_PER_TRANSACTION]
            keys = cluster.unconcluded_on(set(part)) - stored_runs
            with self._transaction(cluster) as saved:
                saved |= self._save(cluster, part, [cluster.runs[key] for key in keys])
            stored_runs |= keys
        with self._transaction(cluster) as saved:
            rest = [run for run in cluster.runs.values() if run.id not in stored_runs]
            saved |= self._save(cluster, (), rest)
        self.prune(cluster)
        self.expire(now)

    def save_nodes(self, cluster: Cluster, names: Collection[str]) -> None:
        """Store these nodes and their runs, as one part of a snapshot.

        A wide run is stored with its first node only, and so once in each snapshot.
        """
        runs = (cluster.runs[key] for key in cluster.unconcluded_on(names))
        led = [run.id for run in runs if run.parts[0].node in names]
        with self._transaction(cluster) as saved:
            saved |= self._save_subjects(cluster, names, led)

    def prune(self, cluster: Cluster) -> None:
        """Delete the nodes and runs that the cluster has dropped, and store its pending usage."""
        with self._transaction(cluster) as saved:
            saved |= cluster.meter.settled.keys() - cluster.nodes.keys()
            for table, key, kept in (
                ("nodes", "name", cluster.nodes),
                ("runs", "id", cluster.runs),
            ):
                stored = self._db.execute(f"SELECT {key} FROM {table}")
                gone = [row for row in stored if row[0] not in kept]
                self._db.executemany(f"DELETE FROM {table} WHERE {key} = ?", gone)
            self._add_usage(cluster.meter.unstored)
        cluster.meter.unstored.clear()

    def expire(self, now: float) -> None:
        """Delete the rows that are past their retention. This scans whole tables."""
        with self._db:
            self._db.execute("DELETE FROM alerts WHERE closed_at < ?", (now - _RETENTION_S,))
            self._db.execute("DELETE FROM cancels WHERE closed_at < ?", (now - _RETENTION_S,))
            self._db.execute("DELETE FROM audit WHERE time < ?", (now - _AUDIT_RETENTION_S,))
            self._db.execute(
                "DELETE FROM usage WHERE hour < ?", ((now - _AUDIT_RETENTION_S) / HOUR,)
            )
            self.messages.forget_before(now - _RETENTION_S)
            self.deliveries.forget_before(now - _RETENTION_S)

    def usage(self, since: float, meter: UsageMeter) -> dict[str, Usage]:
        """Return stored and pending GPU time by user, from the start of the hour of `since`."""
        query = """SELECT user, sum(held_s), sum(idle_s), sum(hung_s), sum(granted_s)
                   FROM usage WHERE hour >= ? GROUP BY user"""
        totals = meter.pending_usage(int(since // HOUR))
        for user, *sums in self._db.execute(query, (since // HOUR,)):
            totals.setdefault(user, Usage()).add(Usage(*sums))
        return totals

    def audit(
        self, people: Collection[str] | None, most: int, person: str | None = None
    ) -> list[AuditEntry]:
        """Return up to `most` audit entries, newest first.

        With `people`, return only the entries made by those Unix accounts or about their runs, and
        those made by the member of the chat whose id is `person`.
        """
        entries = starmap(AuditEntry, self._db.execute("SELECT * FROM audit ORDER BY rowid DESC"))
        matching = (
            entry
            for entry in entries
            if people is None or entry.owner in people or is_named_by(entry.who, people, person)
        )
        return list(islice(matching, most))

    @contextmanager
    def _transaction(self, cluster: Cluster) -> Iterator[set[str]]:
        """Open a transaction. The block adds the names of the nodes that it stores to the set.

        Their settled GPU time is stored with them, since their accounts no longer hold it.
        """
        names: set[str] = set()
        self._decoded = ()  # they may no longer be what is stored
        settled = cluster.meter.settled
        with self._db:
            yield names
            if charges := [charge for name in names for charge in settled.get(name, ())]:
                self.archive.inbox.put(Charges(charges))
                self._add_usage(usage_by_hour(charges))
        for name in names:
            settled.pop(name, None)

    def _put_cancel(self, cancel: Cancel, now: float) -> None:
        closed_at = now if cancel.stage == "done" else None
        row = (cancel.id, closed_at, encode(cancel))
        self._db.execute("REPLACE INTO cancels VALUES (?, ?, ?)", row)
        if answer := answer_in(cancel, now):
            self.archive.inbox.put(answer)

    def _add_usage(self, by_hour: Mapping[tuple[int, str], Usage]) -> None:
        self._db.executemany(
            """INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (hour, user) DO UPDATE SET
                   held_s = held_s + excluded.held_s, idle_s = idle_s + excluded.idle_s,
                   hung_s = hung_s + excluded.hung_s, granted_s = granted_s + excluded.granted_s""",
            ((*key, u.held_s, u.idle_s, u.hung_s, u.granted_s) for key, u in by_hour.items()),
        )

    def _save_subjects(
        self, cluster: Cluster, names: Collection[str], run_ids: Iterable[str | None] = ()
    ) -> set[str]:
        """Store these nodes and runs, and every other unconcluded run on the nodes, as `_save`.

        A node's record says which events have been applied. A run stored earlier than its node
        would miss those events after a restart. A wide run that has been stored before is left out
        unless it is named, and its nodes' records then say that no event has been applied.
        """
        keys = {key for key in run_ids if key in cluster.runs}
        left_out = set()
        for key in cluster.unconcluded_on(names) - keys:
            is_stored = "SELECT 1 FROM runs WHERE id = ?"
            if _is_wide(cluster.runs[key]) and self._db.execute(is_stored, (key,)).fetchone():
                left_out.add(key)
            else:
                keys.add(key)
        ahead = {part.node for key in left_out for part in cluster.runs[key].parts}
        return self._save(cluster, names, [cluster.runs[key] for key in keys], ahead)

    def _save(
        self,
        cluster: Cluster,
        names: Iterable[str],
        runs: Collection[Run],
        ahead: Collection[str] = (),
    ) -> set[str]:
        """Store these nodes and runs, and return the names of the nodes that were stored.

        The nodes in `ahead` are stored without their record of which events have been applied.
        """
        names = set(names)
        # A run cannot be restored without all its nodes, so add the nodes not yet stored.
        others = {name for run in runs for name in run.nodes} - names
        query = "SELECT 1 FROM nodes WHERE name = ?"
        names |= {name for name in others if not self._db.execute(query, (name,)).fetchone()}
        nodes = (cluster.nodes[name] for name in sorted(names) if name in cluster.nodes)
        nodes = (replace(n, seq=-1, earlier_seqs={}) if n.name in ahead else n for n in nodes)
        self._db.executemany(
            "REPLACE INTO nodes VALUES (?, ?)", ((n.name, encode(n)) for n in nodes)
        )
        self._db.executemany("REPLACE INTO runs VALUES (?, ?)", ((r.id, encode(r)) for r in runs))
        return names

    def _read(self, kind: type[T], query: str) -> list[T]:
        return [decode(kind, state) for (state,) in self._db.execute(query)]


def _is_wide(run: Run) -> bool:
    return len(run.parts) > _MAX_PARTS_STORED_TOGETHER
