"""Works out whom a notice is meant to alert: the people it names, and their runs' followers."""

from dataclasses import replace
from typing import Literal

from bot.alerts.alert import run_key
from bot.alerts.board import Board
from bot.alerts.lifecycle import Lifecycle
from bot.alerts.personal import Follower
from bot.people.roster import Roster, reader_for
from bot.rules.registry import FAILED, RULES
from bot.state.cluster import Cluster
from bot.text.cards import CANCELS, ENDINGS, Notice

# What a person can choose not to hear of, and what followers hear of.
TOPICS = (*RULES, ENDINGS, CANCELS)

Reason = Literal["named", "deputy", "watcher"]  # why someone reads a notice


class Readers:
    """Finds the readers of notices."""

    def __init__(self, cluster: Cluster, board: Board, alerts: Lifecycle, roster: Roster) -> None:
        self._cluster, self._board, self._alerts, self._roster = cluster, board, alerts, roster

    def addressee(self, notice: Notice) -> str | None:
        """The reader of a direct message, or None for a message in a channel."""
        if notice.audience != "direct":
            return None
        if notice.to:
            return self._roster.reader(notice.to)
        return reader_for(notice.person) if notice.person else None

    def with_topic(self, reply: Notice, parent: Notice | None) -> Notice:
        """The reply, under the topic by which people would choose whether to hear of it."""
        if parent and not reply.topic:
            reply = replace(reply, topic=parent.topic, runs=parent.runs)
        # If a stalled run fails, only a reply to the stall's alert says so.
        runs = filter(None, map(self._cluster.runs.get, reply.runs))
        if reply.topic in RULES and reply.card.mention and any(r.outcome == "failed" for r in runs):
            return replace(reply, topic=FAILED)
        return reply

    def of(self, notice: Notice, now: float) -> dict[str, Reason]:
        """The notice's readers. A reply that mentions nobody has none of its own."""
        accounts = {*notice.card.mention}
        named = [*map(self._roster.reader, notice.card.mention), *map(reader_for, notice.members)]
        if notice.thread is None and (addressee := self.addressee(notice)):
            accounts.update([notice.to] if notice.to else [])
            named.append(addressee)
        readers: dict[str, Reason] = dict.fromkeys(named, "named")
        if notice.topic not in TOPICS:
            return readers
        runs = set(notice.runs)
        for each in self._board.followers:
            if not each.has_expired(now) and self._concerns(each, notice, accounts, runs):
                reader = self._roster.canonical(each.reader)
                if readers.get(reader, "watcher") == "watcher":
                    readers[reader] = each.role
        return readers

    def _concerns(
        self, follower: Follower, notice: Notice, accounts: set[str], runs: set[str]
    ) -> bool:
        if follower.runs and notice.key in self._board.storms:  # a storm's notice lists no runs
            alerts = (self._alerts.get(notice.topic, run_key(each)) for each in follower.runs)
            return any(alert and alert.storm == notice.key for alert in alerts)
        if follower.runs and runs.isdisjoint(follower.runs):
            return False
        if follower.owner in accounts:
            return True
        # A cancel does not mention an owner who asked for it, and an unknown owner is never
        # mentioned. Their followers must still hear.
        if notice.thread is None and (notice.topic == CANCELS or follower.owner is None):
            known = filter(None, map(self._cluster.runs.get, runs))
            return any(follower.covers(run.user, run.id) for run in known)
        return False
