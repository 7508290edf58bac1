"""Evaluates the rules, and turns their findings into alerts, notices and the steps of policies."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import TypeVar

from bot.alerts.alert import Alert, AlertChange, Subject, node_key, run_key
from bot.alerts.bare_terminals import bare_terminal_notice
from bot.alerts.board import Board
from bot.alerts.crash_loops import CrashLoops
from bot.alerts.endings import passed_notice
from bot.alerts.failed_pods import failed_pod_notice
from bot.alerts.lifecycle import Lifecycle
from bot.alerts.notifier import Notifier
from bot.alerts.storms import traits_of
from bot.cancel.manager import CancelChange, CancelManager
from bot.cancel.policy import Policies, owner_asks
from bot.cancel.restart.policy import RestartPolicies
from bot.config import Config
from bot.evaluation.failures import Failures
from bot.evaluation.pacing import Pacing
from bot.rules.base import (
    UNKNOWN,
    EvalContext,
    Finding,
    NodeRule,
    Rule,
    RunRule,
    ShareRule,
    Verdict,
)
from bot.rules.registry import FAILED, NODE_DOWN, rule_class
from bot.state.cluster import Cluster
from bot.state.jobs import Queue
from bot.state.node import Node
from bot.state.pod_endings import is_in_workload
from bot.state.run import Run
from bot.state.run_registry import KEEP_ENDED_S

RuleChange = AlertChange | Board | CancelChange | Run
Judged = TypeVar("Judged")  # a rule's subject: a run, a node, or a node and a user

_BREACHED = Verdict.BREACHED  # a member of an enum is slow to look up


@dataclass(frozen=True)
class EngineParts:
    """The parts of the engine that evaluating a rule reads or changes."""

    config: Config
    cluster: Cluster
    board: Board
    alerts: Lifecycle
    notifier: Notifier
    cancels: CancelManager
    failures: Failures


class Evaluator:
    """Evaluates the enabled rules for nodes, for users' shares of nodes, and for runs."""

    def __init__(self, parts: EngineParts) -> None:
        config, cluster, rules = parts.config, parts.cluster, parts.config.rules
        self._config, self._cluster, self._board = config, cluster, parts.board
        self._alerts, self._notifier = parts.alerts, parts.notifier
        self._cancels, self._failures = parts.cancels, parts.failures
        dry_run = config.cancel.dry_run or config.alerts.shadow
        settings = config.cancel.model_copy(update={"dry_run": dry_run})
        self._policies = Policies(settings, cluster, parts.cancels)
        self.restart_policies = RestartPolicies(settings, cluster, parts.cancels, parts.alerts)
        self.run_rules = {n: r for n, r in rules if isinstance(r, RunRule) and r.enabled}
        self._node_rules = {n: r for n, r in rules if isinstance(r, NodeRule) and r.enabled}
        self._share_rules = {n: r for n, r in rules if isinstance(r, ShareRule) and r.enabled}
        self._crash_loops = CrashLoops(parts.alerts, cluster.runs)
        self._pacing = Pacing({n for n, r in self.run_rules.items() if r.reads_every_node})
        self._context = EvalContext(cluster, 0.0, firing=False)

    def judge_changed(
        self, changed: dict[str, Node], silent: dict[str, Node], now: float
    ) -> list[RuleChange]:
        """Evaluate the nodes that have new events or have gone silent, and the former's runs.

        A run's watched time advances only with its nodes' events, so no other run needs evaluating.
        """
        isolated = self._failures.isolated
        changes: list[RuleChange] = []
        for node in (changed | silent).values():
            changes += isolated("Judging a node", self._judge_node(node, now))
        if self._share_rules:
            for node in changed.values():
                if queue := self._cluster.queues.of_node(node.name):
                    changes += isolated("Judging a share", self._judge_shares(node, queue, now))
        reports: dict[str, int] = {}  # by run: how many of its nodes have changed
        for node in changed.values():
            for key in sorted(node.runs):
                reports[key] = reports.get(key, 0) + 1
        for key, count in reports.items():
            run = self._cluster.runs[key]
            skipped = self._pacing.rules_to_skip(run, count)
            changes += isolated("Judging a run", self.judge_run(run, now, skipped))
            if run.bare_terminal:
                changes += bare_terminal_notice(run, self._board, now)
            if is_in_workload(run):
                changes += isolated("Judging a run's pods", self._judge_pods(run, now))
        return changes

    def _judge_pods(self, run: Run, now: float) -> Iterator[RuleChange]:
        if FAILED in self.run_rules and not self._cancels.is_stopping(run):
            yield from failed_pod_notice(run, self._cluster.queues, self._board, now)

    def judge_run(self, run: Run, now: float, skipped: Container[str] = ()) -> Iterator[RuleChange]:
        """Evaluate a run's rules, other than those in `skipped`."""
        if run.ignored or self._has_stale_part(run):
            return
        key, ended = run_key(run.id), run.ended_at is not None
        if run.before_gpus and not ended:
            return  # what a job prints while it prepares says nothing about a training
        exempt = run.outsider or self._cancels.is_stopping(run)
        for name, rule in self.run_rules.items():
            if name in run.settled or name in skipped or (ended and not rule.judges_endings):
                continue
            is_quiet = run.quiet and not owner_asks(run, name) and name not in run.auto_restart
            if (exempt or is_quiet) and rule.about_training:
                continue
            if (finding := self.evaluate(name, rule.judge, run, key, now)) is None:
                continue
            self._pacing.note_finding(run, name)
            subject, watched_s = Subject(run.id, tuple(run.hosts)), run.rhythm.watched_s
            yield from self._update_alert(name, rule, subject, finding, run, watched_s, now)
            if finding.final:
                run.settled.append(name)
                yield run
                yield passed_notice(run, name, finding)
            if rule.about_training:
                firing = name in self._alerts.firing_on(key)
                # A restart comes first. If it is refused, a cancel's policy may still apply.
                yield from self.restart_policies.note(run, name, finding, now, firing=firing)
                yield from self._policies.note(run, name, finding, now, firing=firing)

    def evaluate(
        self,
        name: str,
        judge: Callable[[Judged, EvalContext], Finding],
        judged: Judged,
        key: str,
        now: float,
    ) -> Finding | None:
        """Evaluate one rule. Returns None if the finding cannot start or change an alert."""
        alert, context = self._alerts.get(name, key), self._context
        # One context serves a whole tick, because this runs for every rule and subject.
        if context.now != now:
            context = self._context = EvalContext(self._cluster, now, firing=False)
        if alert and alert.state == "firing":
            context = EvalContext(self._cluster, now, firing=True)
        try:
            finding = judge(judged, context)
            matters = alert or finding.verdict is _BREACHED or finding.final
        except Exception:
            self._failures.note(f"The {name} rule", key)
            return UNKNOWN if alert else None
        return finding if matters else None

    def close(
        self, alert: Alert, how: str, now: float, *, urgent: bool = False
    ) -> Iterator[RuleChange]:
        """Resolve an alert with the text `how`. If `urgent`, its owners are mentioned."""
        return self._notifier.notify(self._alerts.close(alert, how, now, urgent=urgent), now)

    def drop(self, alert: Alert, now: float) -> Iterator[RuleChange]:
        """Close an alert without any message."""
        return self._notifier.notify(self._alerts.drop(alert, now), now)

    def prune(self, now: float) -> Iterator[RuleChange]:
        """Close the alerts whose subjects or rules have gone."""
        self._crash_loops.prune()
        self._pacing.prune(self._cluster.runs)
        for alert in self._alerts:
            run = self._cluster.runs.get(alert.subject.run or "")
            is_old = run is None or now - (run.ended_at or now) > KEEP_ENDED_S
            if alert.subject.run and is_old and rule_class(alert.rule).judges_endings:
                # An ended run cannot recover, so its alert is dropped and not shown as resolved.
                yield from self.drop(alert, now)
            elif not self._is_watched(alert, run):
                yield from self.close(alert, "This is no longer watched.", now)

    def _is_watched(self, alert: Alert, run: Run | None) -> bool:
        """Whether the alert's rule is still enabled, and its subject still known."""
        if alert.subject.run is None:
            is_enabled = alert.rule in self._node_rules or alert.rule in self._share_rules
            return is_enabled and alert.subject.nodes[0] in self._cluster.nodes
        return alert.rule in self.run_rules and run is not None and not run.ignored

    def _judge_node(self, node: Node, now: float) -> Iterator[RuleChange]:
        key, watched_s = node_key(node.name), node.watched_s
        for name, rule in self._node_rules.items():
            if finding := self.evaluate(name, rule.judge, node, key, now):
                subject = Subject(None, (node.name,))
                yield from self._update_alert(name, rule, subject, finding, None, watched_s, now)

    def _judge_shares(self, node: Node, queue: Queue, now: float) -> Iterator[RuleChange]:
        users = {job.user for job in queue.on_node.get(node.name, ())}
        users |= {run.user for run in self._cluster.runs_on(node) if run.user}
        at_s = node.watched_s
        for user in sorted(users | self._alerts.users_on(node.name)):
            subject = Subject(None, (node.name,), user)
            for name, rule in self._share_rules.items():
                if finding := self.evaluate(name, rule.judge, (node, user), subject.key, now):
                    yield from self._update_alert(name, rule, subject, finding, None, at_s, now)

    def _has_stale_part(self, run: Run) -> bool:
        """Whether one of the run's nodes is down, or is still sending its backlog."""
        behind, down = self._cluster.behind, self._alerts.by_node(NODE_DOWN)
        if not (behind or down):
            return False
        # `isdisjoint` walks the smaller of the two.
        live = run.summary.live_nodes
        return not (live.isdisjoint(behind) and live.isdisjoint(down.keys()))

    def _update_alert(
        self,
        name: str,
        rule: Rule,
        subject: Subject,
        finding: Finding,
        run: Run | None,
        watched_s: float,
        now: float,
    ) -> Iterator[RuleChange]:
        try:
            for change in self._alerts.note(name, rule, subject, finding, run, watched_s, now):
                if run and change.what == "fired":
                    run.tally.note_alert(name)
                    change.alert.traits = traits_of(run) if rule.judges_endings else ()
                    if earlier := self._crash_loops.note(change.alert, run):
                        yield self._notifier.continue_loop(earlier, change.alert, now)
                    asks = rule.asks_feedback and self._config.feedback.enabled
                    change.alert.asks_feedback = asks
                yield from self._notifier.notify(change, now)
        except Exception:
            self._failures.note(f"The {name} rule", subject.key)
