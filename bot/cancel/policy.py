"""Cancelling without a click, where an admin or the run's owner has asked for it."""

from bot.cancel import ways
from bot.cancel.desk import CancelChange, CancelDesk
from bot.cancel.record import Cancel, Mode, Policy
from bot.config import CancelSettings
from bot.rules.base import Finding, Verdict
from bot.state.cluster import Cluster
from bot.state.run import Run

# After the other rules' alerts, a run either cannot save or has nothing worth saving.
_WORTH_SAVING = ("slow", "time_limit")


class Policies:
    def __init__(self, settings: CancelSettings, cluster: Cluster, desk: CancelDesk) -> None:
        self._settings, self._cluster, self._desk = settings, cluster, desk

    def note(
        self, run: Run, rule: str, finding: Finding, now: float, *, firing: bool
    ) -> list[CancelChange]:
        """Only a breach that is seen again after the grace period stops a run."""
        cancel = self._desk.active_on(run.id)
        breached = firing and finding.verdict is Verdict.BREACHED and run.ended_at is None
        breached = breached and self._is_all_in_sight(run, now)
        changes: list[CancelChange] = []
        if cancel is None and breached and self._applies(run, rule):
            cancel, changes = self._warn(run, rule, finding, now)
        if not (
            cancel and cancel.policy and cancel.policy.rule == rule and cancel.stage == "warning"
        ):
            return changes
        if not firing or not self._applies(run, rule, again=True):
            run.spared.remove(rule)
            return self._desk.conclude(cancel, "called_off", "the alert is over", now)
        if not breached or run.rhythm.watched_s < cancel.policy.acts_at_s:
            return changes
        if cancel.policy.dry_run or self._settings.dry_run:
            return changes + self._desk.conclude(cancel, "dry_run", "", now)
        return changes + self._desk.proceed(cancel, run, now)

    def _is_all_in_sight(self, run: Run, now: float) -> bool:
        cluster = self._cluster
        nodes = map(cluster.nodes.__getitem__, ways.collector_nodes(run, cluster))
        return all(now - node.heard_at <= cluster.patience_s(node) for node in nodes)

    def _applies(self, run: Run, rule: str, *, again: bool = False) -> bool:
        return (again or rule not in run.spared) and (
            rule in self._settings.auto or owner_asks(run, rule)
        )

    def _warn(
        self, run: Run, rule: str, finding: Finding, now: float
    ) -> tuple[Cancel | None, list[CancelChange]]:
        offered = ways.modes(run, self._cluster, stuck=False)
        if not offered:
            return None, []
        mode: Mode = offered[0] if rule in _WORTH_SAVING else "now"
        # Unless the alert clears in time, this is the one attempt: "Keep it running" is for good.
        run.spared.append(rule)
        grace_s, reason = self._settings.grace, " ".join(finding.evidence[:2])
        policy = Policy(
            rule, reason, run.rhythm.watched_s + grace_s, grace_s, self._settings.dry_run
        )
        by = f"{run.user}'s {rule} policy" if owner_asks(run, rule) else f"the {rule} policy"
        return self._desk.begin(run, mode, by, now, by_owner=False, policy=policy)


def owner_asks(run: Run, rule: str) -> bool:
    has_gate = run.keep_under_s is not None or run.cancel_over_s is not None
    return rule in run.auto_cancel or (rule == "speed_gate" and has_gate)
