"""The engine: events, commands and the time go in, and changes come out.

It does no I/O and reads no clock, so `gpuward replay` and the tests run it exactly as the bot does.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bot.accounting.accountant import Accountant
from bot.accounting.ended_run import EndedRun
from bot.alerts.alert import Alert, AlertChange, Diagnosis, Feedback, node_key, run_key
from bot.alerts.board import Board, Mute, Storm, WaitlistEntry
from bot.alerts.endings import ending_notice
from bot.alerts.lifecycle import Lifecycle, add_diagnosis
from bot.alerts.notifier import Notifier
from bot.alerts.waitlist import check_waitlist
from bot.cancel.manager import CancelManager
from bot.cancel.record import AuditEntry, Cancel, Dispatch
from bot.claims.manager import ClaimManager
from bot.config import Config
from bot.evaluation.closing import RunCloser
from bot.evaluation.evaluator import EngineParts, Evaluator
from bot.evaluation.failures import Failures
from bot.people.manager import PeopleManager
from bot.rules.base import UNKNOWN, Verdict
from bot.rules.registry import GPU_FAULT, rule_class
from bot.state.cluster import Cluster
from bot.state.gpu_health import mark_repaired
from bot.state.inventory import retire
from bot.state.node import GpuState, Node
from bot.state.run import Run
from bot.state.silence import SilentNodes
from bot.text.cards import Notice
from collectors.common.units import MINUTE
from collectors.events import Event

log = logging.getLogger(__name__)

# What the caller must store, and then act on. A `Run` appears here when it must be stored in the
# same transaction as a notice about it. Otherwise a restart would send that notice again. A
# `Node` appears when a command has changed it.
Change = AlertChange | Notice | Board | Cancel | Dispatch | AuditEntry | Run | Node | EndedRun

_WAITLIST_INTERVAL_S = 2.0
_WAITLIST_NODES_PER_S = 1000  # a check reads every node, so a large cluster is checked less often


@dataclass
class EngineState:
    """The stored state with which an engine resumes after a restart."""

    nodes: Iterable[Node] = ()
    runs: Iterable[Run] = ()
    alerts: Sequence[Alert] = ()  # the open ones, and the recently resolved ones
    cancels: Iterable[Cancel] = ()
    board: Board = field(default_factory=Board)


class Engine:
    """Owns the cluster's state, the alerts, the board and the cancels, and evaluates the rules.

    Only the engine and its `cancels`, `claims` and `people` change that state. Their methods
    return the changes, which the caller must pass to `Bus.commit`.
    """

    def __init__(self, config: Config, now: float, memory: EngineState | None = None) -> None:
        state, rules = memory or EngineState(), config.rules
        self.config, self.now, self.board = config, now, state.board
        self.cluster = Cluster(
            config.runs,
            block_s=rules.slow.block_s,
            silent_node_s=rules.node_down.after,
            xid_policy=rules.gpu_fault.xid_policy,
        )
        self.cluster.restore(state.nodes, state.runs, now)
        self.accountant = Accountant(self.cluster, rules.stall)
        down = rules.node_down
        self.silent_nodes = SilentNodes(self.cluster, down.limit_s, down.after)
        self.alerts = Lifecycle(alert for alert in state.alerts if alert.state != "resolved")
        self.notifier = Notifier(config.alerts, self.alerts, self.board, state.alerts)
        self.cancels = CancelManager(config.cancel, self.cluster, state.cancels, now)
        self.claims = ClaimManager(config, self.cluster, self.board.links)
        self.people = PeopleManager(config, self.cluster, self.board, self.alerts)
        failures = self._failures = Failures(log)
        parts = EngineParts(
            config, self.cluster, self.board, self.alerts, self.notifier, self.cancels, failures
        )
        self._evaluator = Evaluator(parts)
        self._closer = RunCloser(parts, self._evaluator, self.accountant, self._ending_notices)
        self._changed: dict[str, Node] = {}  # the nodes with new events since the last tick
        self._prune_at = self._waitlist_at = now

    # Events and time

    def apply(self, event: Event) -> list[Change]:
        """Update the state with one event. Rules wait for `tick`, so they see whole polls."""
        node = self.cluster.apply(event, self.now)
        if node and node.behind:
            # The node is sending its backlog. A problem in those old events may be over by now.
            self._changed.pop(node.name, None)
        elif node:
            self._changed[node.name] = node
        if event.type == "run" and (restart := self.cancels.successors.link(event)):
            return list(self._note_restarted(restart))
        return list(self._closer.close_ended(self.now)) if event.type == "run_ended" else []

    def tick(self, now: float) -> list[Change]:
        """Advance to `now`: evaluate the rules on what has changed, and act on deadlines."""
        self.now, isolated = now, self._failures.isolated
        changes: list[Change] = []
        if now >= self._prune_at:
            self._prune_at = now + MINUTE
            changes += isolated("Pruning old state", self._prune())
        changed, self._changed = self._changed, {}
        changes += self._evaluator.judge_changed(changed, self.silent_nodes.take_changed(now), now)
        if now >= self._waitlist_at:
            nodes = len(self.cluster.nodes)
            self._waitlist_at = now + max(_WAITLIST_INTERVAL_S, nodes / _WAITLIST_NODES_PER_S)
            free_for_s = self.config.claims.free_after
            notices = check_waitlist(self.board, self.cluster, now, free_for_s=free_for_s)
            changes += isolated("Checking the waitlist", notices)
        changes += self._closer.close_ended(now)
        changes += isolated("Advancing a cancel", self.cancels.tick(now))
        changes += isolated("Restarting by policy", self._evaluator.restart_policies.tick(now))
        changes += isolated("Following up an alert", self.notifier.tick(now))
        changes += isolated("Checking claims", self.claims.tick(now, changed.values()))
        changes += isolated("Ending quiet hours and handovers", self.people.tick(now))
        return changes

    def route(self, changes: Iterable[Change]) -> Iterator[Change]:
        """Yield the changes, with each notice adapted to its readers' settings."""
        for change in changes:
            if not isinstance(change, Notice):
                yield change
                continue
            try:
                yield from list(self.people.route(change, self.now))
            except Exception:
                self._failures.note("Applying personal settings")
                yield change

    def discount_downtime(self, seconds: float) -> None:
        """Do not count as any node's silence the time in which the bot was not listening."""
        for node in self.cluster.nodes.values():
            node.heard_at += seconds

    def note_alive(self, node: str, now: float) -> None:
        """Record that a node has answered a ping, although none of its events has been applied."""
        if known := self.cluster.nodes.get(node):
            known.heard_at = now

    def note_diagnosis(self, alert: Alert, diagnosis: Diagnosis, *, reply: bool) -> list[Change]:
        """Add a diagnosis to an alert that still fires. With `reply`, post its suspect too."""
        if alert.state != "firing" or diagnosis == alert.diagnosis:
            return []
        return list(self.notifier.notify(add_diagnosis(alert, diagnosis, reply=reply), self.now))

    # Commands. The caller has already checked that the person may do these.

    def close(self, alert: Alert, how: str, *, urgent: bool = False) -> Iterator[Change]:
        """Resolve an alert with the text `how`. If `urgent`, its owners are mentioned."""
        return self._evaluator.close(alert, how, self.now, urgent=urgent)

    def acknowledge(self, alert: Alert, by: str, now: float) -> list[Change]:
        return list(self.notifier.acknowledge(alert, by, now))

    def acknowledge_storm(
        self, storm: Storm, alerts: Collection[Alert], by: str, now: float
    ) -> list[Change]:
        return list(self.notifier.acknowledge_storm(storm, alerts, by, now))

    def snooze(self, alert: Alert, by: str, now: float) -> list[Change]:
        return list(self.notifier.snooze(alert, by, now))

    def accept_as_normal(self, alert: Alert, by: str, now: float) -> tuple[str, list[Change]]:
        """Resolve a run's alert as a false alarm, and call off the cancel that it was warning of.

        Returns the rule's sentence on what will change, and the changes.
        """
        run = self.cluster.runs[alert.subject.run or ""]
        effect: str = getattr(self.config.rules, alert.rule).accept_as_normal(run)
        alert.answered_at = alert.answered_at or now
        if alert.asks_feedback:
            alert.feedback, alert.called_normal = Feedback(False, by), True
        if rule_class(alert.rule).means_halted:
            self.accountant.forgive(run)
        changes = list(self.close(alert, f"{by} says that this is normal. {effect}"))
        cancel = self.cancels.active_on(run.id)
        if cancel and cancel.is_warning_for(alert.rule):
            changes += self.cancels.overrule(cancel, by, now, stop=False)
        return effect, changes

    def give_feedback(self, alert: Alert, feedback: Feedback, now: float) -> list[Change]:
        """Record an answer to "Was this right?". The alert may have closed."""
        alert.feedback = feedback
        return list(self.notifier.notify(AlertChange(alert, "handled"), now))

    def mute(self, mute: Mute) -> list[Change]:
        self.board.add_mute(mute)
        return [self.board]

    def unmute(self, mutes: Collection[Mute]) -> list[Change]:
        lifted = set(mutes)
        self.board.mutes[:] = [each for each in self.board.mutes if each not in lifted]
        return [self.board]

    def join_waitlist(self, entry: WaitlistEntry) -> list[Change]:
        """Add an entry, in place of the same person's earlier one."""
        self.board.leave_waitlist(entry.person, entry.name)
        self.board.wishes.append(entry)
        return [self.board]

    def leave_waitlist(self, person: str | None, name: str) -> list[Change]:
        self.board.leave_waitlist(person, name)
        return [self.board]

    def link_account(self, account: str, person: str) -> list[Change]:
        """Record that a Unix account belongs to the chat member with the id `person`."""
        self.board.links[account] = person
        return [self.board]

    def unlink_account(self, account: str) -> list[Change]:
        del self.board.links[account]
        return [self.board]

    def retire_gpus(
        self, node: Node, gpus: Sequence[GpuState], by: str, now: float
    ) -> list[Change]:
        """Record that these GPUs are gone for good, so that they raise no more alerts."""
        retire(node, gpus)
        return self._settle_gpus(node, gpus, by, "gone for good", now)

    def mark_gpus_repaired(
        self, node: Node, gpus: Sequence[GpuState], by: str, now: float
    ) -> list[Change]:
        """Record that these GPUs have been reset or repaired, although no sample has shown it."""
        for gpu in gpus:
            mark_repaired(gpu)
        return self._settle_gpus(node, gpus, by, "repaired", now)

    def _settle_gpus(
        self, node: Node, gpus: Sequence[GpuState], by: str, verdict: str, now: float
    ) -> list[Change]:
        """Audit an admin's verdict on GPUs, and resolve the node's alert if no fault remains."""
        what = f"marked {', '.join(gpu.title for gpu in gpus)} as {verdict}"
        changes: list[Change] = [node, AuditEntry(now, by, what, f"node {node.name}", None)]
        key, judge = node_key(node.name), self.config.rules.gpu_fault.judge
        if alert := self.alerts.get(GPU_FAULT, key):
            alert.answered_at = alert.answered_at or now
            finding = self._evaluator.evaluate(GPU_FAULT, judge, node, key, self.now) or UNKNOWN
            if finding.verdict is not Verdict.BREACHED or finding.kind != alert.kind:
                changes += self.close(alert, f"{by} has {what}.")
        return changes

    def _note_restarted(self, cancel: Cancel) -> Iterator[Change]:
        """Store a restart's link to its new run, and resolve the old run's alerts."""
        assert cancel.restart and cancel.restart.successor and cancel.run
        run = self.cluster.runs[cancel.restart.successor]
        yield from (cancel, run)
        yield from self.people.followers.note_restarted(cancel.run, run)
        for name in self._evaluator.run_rules:
            if alert := self.alerts.get(name, run_key(cancel.run)):
                yield from self.close(alert, f"It has been started again, as {run.title}.")

    def _ending_notices(self, run: Run) -> Iterator[Notice]:
        # Programs written for 0.1.0 replace `bot.engine.ending_notice`, so it is called from here.
        return ending_notice(run)

    def _prune(self) -> Iterator[Change]:
        self.cluster.prune(self.now)
        self.cancels.prune(self.now)
        self.notifier.prune(self.now)
        self._closer.prune(self.now)
        yield from self._evaluator.prune(self.now)
