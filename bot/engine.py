"""Events and time go in, changes come out. It does no I/O, so a replay runs it as the bot does."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from bot.alerts.alert import Alert, AlertChange, Subject, node_key, run_key
from bot.alerts.board import Board
from bot.alerts.endings import ending, ending_notice, last_word
from bot.alerts.herald import Herald
from bot.alerts.lifecycle import Lifecycle
from bot.alerts.wishes import grant_wishes
from bot.cancel.desk import CancelDesk
from bot.cancel.policy import Policies, owner_asks
from bot.cancel.record import AuditEntry, Cancel, Dispatch
from bot.cards import Notice
from bot.config import Config
from bot.rules.base import UNKNOWN, Finding, Moment, NodeRule, Rule, RunRule, ShareRule, Verdict
from bot.state.cluster import Cluster
from bot.state.node import Node
from bot.state.run import Run
from collectors.events import Event
from collectors.units import MINUTE

log = logging.getLogger(__name__)

# A `Run` is one that must be stored with what is said of it, or a restart would say it again.
Change = AlertChange | Notice | Board | Cancel | Dispatch | AuditEntry | Run
Judged = TypeVar("Judged")

_WISHES_EVERY_S = 2.0


@dataclass
class Memory:
    """What an engine needs to carry on where another stopped."""

    nodes: Iterable[Node] = ()
    runs: Iterable[Run] = ()
    alerts: Sequence[Alert] = ()  # the open ones, and those that closed lately
    cancels: Iterable[Cancel] = ()
    board: Board = field(default_factory=Board)


class Engine:
    def __init__(self, config: Config, now: float, memory: Memory | None = None) -> None:
        memory, rules = memory or Memory(), config.rules
        self.config, self.now, self.board = config, now, memory.board
        self.cluster = Cluster(
            config.runs, block_s=rules.slow.block_s, silent_node_s=rules.node_down.after
        )
        self.cluster.restore(memory.nodes, memory.runs, now)
        self.alerts = Lifecycle(alert for alert in memory.alerts if alert.state != "resolved")
        self.herald = Herald(config.alerts, self.alerts, self.board, memory.alerts)
        self.cancels = CancelDesk(config.cancel, self.cluster, memory.cancels, now)
        dry_run = config.cancel.dry_run or config.alerts.shadow
        policies = config.cancel.model_copy(update={"dry_run": dry_run})
        self._policies = Policies(policies, self.cluster, self.cancels)
        self._run_rules = {n: r for n, r in rules if isinstance(r, RunRule) and r.enabled}
        self._node_rules = {n: r for n, r in rules if isinstance(r, NodeRule) and r.enabled}
        self._share_rules = {n: r for n, r in rules if isinstance(r, ShareRule) and r.enabled}
        self._changed: dict[str, Node] = {}
        self._reported: set[str] = set()
        self._last_moment = Moment(self.cluster, now, firing=False)
        self._sweep_at = self._prune_at = self._wishes_at = now

    def apply(self, event: Event) -> list[Change]:
        """Fold one event in. Rules wait for `tick`, so that they never see half a poll."""
        node = self.cluster.apply(event, self.now)
        if node and node.behind:
            self._changed.pop(node.name, None)  # what a backlog shows may be over by now
        elif node:
            self._changed[node.name] = node
        return list(self._close_ended_runs()) if event.type == "run_ended" else []

    def tick(self, now: float) -> list[Change]:
        self.now = now
        changes: list[Change] = []
        if now >= self._prune_at:
            self._prune_at = now + MINUTE
            changes += self._contained("Tidying up", self._prune())
        # Runs' clocks move only with their nodes' events. Silence is the nodes' own business.
        changed, self._changed, silent = self._changed, {}, {}
        if now >= self._sweep_at:
            self._sweep_at, since = now + 1, now - self.config.rules.node_down.after
            silent = {n.name: n for n in self.cluster.nodes.values() if n.heard_at <= since}
        for node in (changed | silent).values():
            changes += self._contained("Judging a node", self._judge_node(node))
        for node in changed.values():
            changes += self._contained("Judging a share", self._judge_shares(node))
        runs = {run.id: run for node in changed.values() for run in self.cluster.runs_on(node)}
        for run in runs.values():
            changes += self._contained("Judging a run", self._judge_run(run))
        if now >= self._wishes_at:
            self._wishes_at = now + _WISHES_EVERY_S
            wishes = grant_wishes(self.board, self.cluster, now)
            changes += self._contained("Looking for free GPUs", wishes)
        changes += self._close_ended_runs()
        changes += self._contained("Carrying on a cancel", self.cancels.tick(now))
        changes += self._contained("Following up an alert", self.herald.tick(now))
        return changes

    def overlook(self, seconds: float) -> None:
        """The bot itself was not listening for this long, which is no node's silence."""
        for node in self.cluster.nodes.values():
            node.heard_at += seconds

    def close(self, alert: Alert, how: str, *, urgent: bool = False) -> Iterator[Change]:
        return self.herald.tell(self.alerts.close(alert, how, self.now, urgent=urgent), self.now)

    @property
    def _moment(self) -> Moment:
        if self._last_moment.now != self.now:
            self._last_moment = Moment(self.cluster, self.now, firing=False)
        return self._last_moment

    def _contained(self, work: str, changes: Iterator[Change]) -> Iterator[Change]:
        """What raises once would raise again after a restart, so it must not stop the bot."""
        try:
            yield from changes
        except Exception:
            self._report(work)

    def _report(self, work: str, subject_key: str = "") -> None:
        if work not in self._reported:
            self._reported.add(work)
            where = subject_key and f" on {subject_key}"
            log.exception("%s failed%s. The rest carries on.", work, where)

    def _judge_node(self, node: Node) -> Iterator[Change]:
        key = node_key(node.name)
        for name, rule in self._node_rules.items():
            if finding := self._find(name, rule.judge, node, key):
                subject = Subject(None, (node.name,))
                yield from self._note(name, rule, subject, finding, None, node.watched_s)

    def _judge_shares(self, node: Node) -> Iterator[Change]:
        if not self._share_rules or (queue := self.cluster.queues.of_node(node.name)) is None:
            return
        users = {job.user for job in queue.on_node.get(node.name, ())}
        users |= {run.user for run in self.cluster.runs_on(node) if run.user}
        for user in sorted(users | self.alerts.users_on(node.name)):
            subject = Subject(None, (node.name,), user)
            for name, rule in self._share_rules.items():
                if finding := self._find(name, rule.judge, (node, user), subject.key):
                    yield from self._note(name, rule, subject, finding, None, node.watched_s)

    def _judge_run(self, run: Run) -> Iterator[Change]:
        if run.ignored or any(
            self.cluster.nodes[part.node].behind
            or self.alerts.get("node_down", node_key(part.node))
            for part in run.live_parts
        ):
            return
        key, ended = run_key(run.id), run.ended_at is not None
        hushed = run.outsider or self.cancels.is_stopping(run)
        for name, rule in self._run_rules.items():
            silent = hushed or (run.quiet and not owner_asks(run, name))
            skipped = (silent and rule.about_training) or (ended and not rule.judges_endings)
            if (
                skipped
                or name in run.settled
                or not (finding := self._find(name, rule.judge, run, key))
            ):
                continue
            subject = Subject(run.id, tuple(run.hosts))
            yield from self._note(name, rule, subject, finding, run, run.rhythm.watched_s)
            if finding.final:
                run.settled.append(name)
                yield from (run, last_word(run, name, finding))
            if rule.about_training:
                firing = name in self.alerts.firing_on(key)
                yield from self._policies.note(run, name, finding, self.now, firing=firing)

    def _find(
        self, name: str, judge: Callable[[Judged, Moment], Finding], judged: Judged, key: str
    ) -> Finding | None:
        """A rule's finding, unless it can change nothing."""
        alert = self.alerts.get(name, key)
        firing = alert is not None and alert.state == "firing"
        try:
            finding = judge(judged, replace(self._moment, firing=True) if firing else self._moment)
            matters = finding.final or finding.verdict is Verdict.BREACHED or alert
        except Exception:
            self._report(f"The {name} rule", key)
            return UNKNOWN if alert else None
        return finding if matters else None

    def _note(
        self,
        name: str,
        rule: Rule,
        subject: Subject,
        finding: Finding,
        run: Run | None,
        watched_s: float,
    ) -> Iterator[Change]:
        try:
            for change in self.alerts.note(name, rule, subject, finding, run, watched_s, self.now):
                yield from self.herald.tell(change, self.now)
        except Exception:
            self._report(f"The {name} rule", subject.key)

    def _close_ended_runs(self) -> Iterator[Change]:
        for run in self.cluster.take_ended(self.now):
            yield from self._contained("Closing a run", self._close_run(run))
            yield run

    def _close_run(self, run: Run) -> Iterator[Change]:
        if self.cancels.has_stopped(run):
            run.outcome = "cancelled"
        key, failed = run_key(run.id), run.outcome == "failed"
        yield from self._judge_run(run)
        told = self.alerts.firing_on(key)
        for name, rule in self._run_rules.items():
            alert = self.alerts.get(name, key)
            if alert and not (rule.judges_endings and name in told and failed):
                yield from self.close(alert, ending(run), urgent=failed and "failed" not in told)
        if not {"stall", "failed"} & set(told) and self._ending_is_news(run):
            yield from ending_notice(run)

    def _ending_is_news(self, run: Run) -> bool:
        settings = self.config.alerts
        # A line in a terminal disturbs nobody.
        least_s = settings.endings_after if self.config.slack.bot_token else 0
        muted = any(m.kind == "run" and m.target == run.id for m in self.board.mutes)
        return settings.endings and not muted and (run.ended_at or 0) - run.started >= least_s

    def _prune(self) -> Iterator[Change]:
        self.cluster.prune(self.now)
        self.cancels.prune(self.now)
        self.herald.prune(self.now)
        for alert in self.alerts:
            run = self.cluster.runs.get(alert.subject.run or "")
            if alert.subject.run and run is None and alert.rule == "failed":
                # A failure has no recovery.
                yield from self.herald.tell(self.alerts.drop(alert, self.now), self.now)
            elif not self._is_watched(alert, run):
                yield from self.close(alert, "This is no longer watched.")

    def _is_watched(self, alert: Alert, run: Run | None) -> bool:
        if alert.subject.run is None:
            rules = self._node_rules.keys() | self._share_rules.keys()
            return alert.rule in rules and alert.subject.nodes[0] in self.cluster.nodes
        return alert.rule in self._run_rules and run is not None and not run.ignored
