"""Events and time go in, changes come out. It does no I/O, so a replay runs it as the bot does."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from bot.alerts.alert import Alert, AlertChange, Subject, node_key, run_key
from bot.alerts.endings import ending, ending_notice, last_word
from bot.alerts.lifecycle import Lifecycle
from bot.cancel.desk import CancelDesk
from bot.cancel.policy import Policies
from bot.cancel.record import AuditEntry, Cancel, Dispatch
from bot.cards import Notice
from bot.config import Config
from bot.rules.base import UNKNOWN, Finding, Moment, NodeRule, RunRule, ShareRule, Verdict
from bot.state.cluster import Cluster
from bot.state.node import Node
from bot.state.run import Run
from collectors.events import Event
from collectors.units import MINUTE

log = logging.getLogger(__name__)

Change = AlertChange | Notice | Cancel | Dispatch | AuditEntry
Judged = TypeVar("Judged")


@dataclass
class Memory:
    """What an engine needs to carry on where another stopped."""

    nodes: Iterable[Node] = field(default_factory=list)
    runs: Iterable[Run] = field(default_factory=list)
    alerts: Iterable[Alert] = field(default_factory=list)
    cancels: Iterable[Cancel] = field(default_factory=list)


class Engine:
    def __init__(self, config: Config, now: float, memory: Memory | None = None) -> None:
        memory, rules = memory or Memory(), config.rules
        self.now = now
        self.cluster = Cluster(
            config.runs, block_s=rules.slow.block_s, silent_node_s=rules.node_down.after
        )
        self.cluster.restore(memory.nodes, memory.runs, now)
        self.alerts = Lifecycle(memory.alerts)
        self.cancels = CancelDesk(config.cancel, self.cluster, memory.cancels, now)
        self.shadow = config.alerts.shadow
        policies = config.cancel.model_copy(
            update={"dry_run": config.cancel.dry_run or self.shadow}
        )
        self._policies = Policies(policies, self.cluster, self.cancels)
        self._run_rules = {n: r for n, r in rules if isinstance(r, RunRule) and r.enabled}
        self._node_rules = {n: r for n, r in rules if isinstance(r, NodeRule) and r.enabled}
        self._share_rules = {n: r for n, r in rules if isinstance(r, ShareRule) and r.enabled}
        self._silent_node_s = rules.node_down.after
        self._changed: dict[str, Node] = {}
        self._broken_rules: set[str] = set()
        self._sweep_at = self._prune_at = now

    def apply(self, event: Event) -> list[Change]:
        """Fold one event in. Rules wait for `tick`, so that they never see half a poll."""
        node = self.cluster.apply(event, self.now)
        if node and node.behind:
            self._changed.pop(node.name, None)  # what a backlog shows may be over by now
        elif node:
            self._changed[node.name] = node
        return list(self._close_ended_runs())

    def tick(self, now: float) -> list[Change]:
        self.now = now
        changes: list[Change] = []
        if now >= self._prune_at:
            self._prune_at = now + MINUTE
            changes += self._prune()
        # Runs' clocks move only with their nodes' events. Silence is the nodes' own business.
        changed, self._changed = self._changed, {}
        silent = {}
        if now >= self._sweep_at:
            self._sweep_at, since = now + 1, now - self._silent_node_s
            silent = {n.name: n for n in self.cluster.nodes.values() if n.heard_at <= since}
        for node in (changed | silent).values():
            changes += self._judge_node(node)
        for node in changed.values():
            changes += self._judge_shares(node)
        runs = {run.id: run for node in changed.values() for run in self.cluster.runs_on(node)}
        for run in runs.values():
            changes += self._judge_run(run)
        return [*changes, *self._close_ended_runs(), *self.cancels.tick(now)]

    def overlook(self, seconds: float) -> None:
        """The bot itself was not listening for this long, which is no node's silence."""
        for node in self.cluster.nodes.values():
            node.heard_at += seconds

    def _judge_node(self, node: Node) -> Iterator[Change]:
        key = node_key(node.name)
        for name, rule in self._node_rules.items():
            if finding := self._find(name, rule.judge, node, key):
                subject = Subject(None, (node.name,))
                yield from self.alerts.note(
                    name, rule, subject, finding, run=None, watched_s=node.watched_s, now=self.now
                )

    def _judge_shares(self, node: Node) -> Iterator[Change]:
        if not self._share_rules or (queue := self.cluster.queues.of_node(node.name)) is None:
            return
        users = {job.user for job in queue.on_node.get(node.name, ())}
        users |= {run.user for run in self.cluster.runs_on(node) if run.user}
        for user in sorted(users | self.alerts.users_on(node.name)):
            subject = Subject(None, (node.name,), user)
            for name, rule in self._share_rules.items():
                if finding := self._find(name, rule.judge, (node, user), subject.key):
                    yield from self.alerts.note(
                        name,
                        rule,
                        subject,
                        finding,
                        run=None,
                        watched_s=node.watched_s,
                        now=self.now,
                    )

    def _judge_run(self, run: Run) -> Iterator[Change]:
        subject = Subject(run.id, tuple(run.hosts))
        if run.ignored or any(
            self.alerts.get("node_down", node_key(p.node)) for p in run.live_parts
        ):
            return
        for name, rule in self._run_rules.items():
            hushed = rule.about_training and (
                run.quiet or run.outsider or self.cancels.is_stopping(run)
            )
            if (
                hushed
                or name in run.settled
                or (run.ended_at is not None and not rule.judges_endings)
            ):
                continue
            if finding := self._find(name, rule.judge, run, subject.key):
                watched_s = run.rhythm.watched_s
                yield from self.alerts.note(
                    name, rule, subject, finding, run=run, watched_s=watched_s, now=self.now
                )
                if finding.final:
                    run.settled.append(name)
                    yield last_word(run, name, finding)
                if rule.about_training:
                    firing = name in self.alerts.firing_on(subject.key)
                    yield from self._policies.note(run, name, finding, self.now, firing=firing)

    def _find(
        self, name: str, judge: Callable[[Judged, Moment], Finding], judged: Judged, key: str
    ) -> Finding | None:
        """A rule's finding, unless it can change nothing."""
        alert = self.alerts.get(name, key)
        firing = alert is not None and alert.state == "firing"
        try:
            finding = judge(judged, Moment(self.cluster, self.now, firing))
        except Exception:
            finding = UNKNOWN
            if name not in self._broken_rules:
                self._broken_rules.add(name)
                log.exception("The %s rule failed on %s. The other rules carry on.", name, key)
        return finding if alert or finding.final or finding.verdict is Verdict.BREACHED else None

    def _close_ended_runs(self) -> Iterator[Change]:
        for run in self.cluster.take_ended(self.now):
            if self.cancels.has_stopped(run):
                run.outcome = "cancelled"
            key = run_key(run.id)
            yield from self._judge_run(run)
            told = self.alerts.firing_on(key)
            for name, rule in self._run_rules.items():
                alert = self.alerts.get(name, key)
                if alert and not (rule.judges_endings and name in told and run.outcome == "failed"):
                    urgent = run.outcome == "failed" and "failed" not in told
                    yield from self.alerts.close(alert, ending(run), self.now, urgent=urgent)
            if self.cluster.site.announce_endings and not {"stall", "failed"} & set(told):
                yield from ending_notice(run)

    def _prune(self) -> Iterator[Change]:
        self.cluster.prune(self.now)
        self.cancels.prune(self.now)
        for alert in self.alerts:
            run = self.cluster.runs.get(alert.subject.run or "")
            if alert.subject.run and run is None and alert.rule == "failed":
                yield from self.alerts.drop(alert, self.now)  # a failure has no recovery
            elif not self._is_watched(alert, run):
                yield from self.alerts.close(alert, "This is no longer watched.", self.now)

    def _is_watched(self, alert: Alert, run: Run | None) -> bool:
        if alert.subject.run is None:
            rules = self._node_rules.keys() | self._share_rules.keys()
            return alert.rule in rules and alert.subject.nodes[0] in self.cluster.nodes
        return alert.rule in self._run_rules and run is not None and not run.ignored
