"""Cancels a run automatically on an alert, if an admin or the run's owner has set a policy."""

from bot.cancel import planning
from bot.cancel.manager import CancelChange, CancelManager
from bot.cancel.record import Cancel, Mode, Policy
from bot.config import CancelSettings
from bot.rules.base import Finding, Verdict
from bot.rules.registry import rule_class
from bot.state.cluster import Cluster
from bot.state.run import Run


class Policies:
    """Warns of an automatic cancel, and carries it out if the alert outlasts `cancel.grace`."""

    def __init__(self, settings: CancelSettings, cluster: Cluster, desk: CancelManager) -> None:
        self._settings, self._cluster, self._cancels = settings, cluster, desk

    def note(
        self, run: Run, rule: str, finding: Finding, now: float, *, firing: bool
    ) -> list[CancelChange]:
        """Apply one finding. A run is stopped only by a breach seen after the grace period."""
        cancel = self._cancels.active_on(run.id)
        if cancel and cancel.restart:
            return []
        breached = firing and finding.verdict is Verdict.BREACHED and run.ended_at is None
        is_covered = cancel is not None or self._applies(run, rule)
        breached = breached and is_covered and all_nodes_report(run, self._cluster, now)
        changes: list[CancelChange] = []
        if cancel is None and breached and self._applies(run, rule):
            cancel, changes = self._warn(run, rule, finding, now)
        if cancel is None or cancel.policy is None or not cancel.is_warning_for(rule):
            return changes
        if not firing or not self._applies(run, rule, again=True):
            run.spared.remove(rule)
            return self._cancels.conclude(cancel, "called_off", "the alert is over", now)
        if not breached or run.rhythm.watched_s < cancel.policy.acts_at_s:
            return changes
        if others := planning.dependants(run, self._cluster):
            reason = f"that would also stop {others[0].title}, which it started"
            return changes + self._cancels.conclude(cancel, "refused", reason, now)
        if cancel.policy.dry_run or self._settings.dry_run:
            return changes + self._cancels.conclude(cancel, "dry_run", "", now)
        return changes + self._cancels.proceed(cancel, run, now)

    def _applies(self, run: Run, rule: str, *, again: bool = False) -> bool:
        """Whether a policy covers the run. Unless `again`, one that was already tried does not."""
        return (again or rule not in run.spared) and (
            rule in self._settings.auto or owner_asks(run, rule)
        )

    def _warn(
        self, run: Run, rule: str, finding: Finding, now: float
    ) -> tuple[Cancel | None, list[CancelChange]]:
        offered = planning.modes(run, self._cluster, stuck=False)
        # A policy covers only this run, so it leaves alone one that another run depends on.
        if not offered or planning.dependants(run, self._cluster):
            return None, []
        mode: Mode = offered[0] if rule_class(rule).save_before_cancel else "now"
        # A policy gets one attempt per run, so that "Keep it running" is final. The attempt is
        # given back if the alert resolves during the grace period.
        run.spared.append(rule)
        grace_s, reason = self._settings.grace, " ".join(finding.evidence[:2])
        policy = Policy(
            rule, reason, run.rhythm.watched_s + grace_s, grace_s, self._settings.dry_run
        )
        by = f"{run.user}'s {rule} policy" if owner_asks(run, rule) else f"the {rule} policy"
        return self._cancels.begin(run, mode, by, now, by_owner=False, policy=policy)


def all_nodes_report(run: Run, cluster: Cluster, now: float) -> bool:
    """Whether every collector that a stop of the run needs has been heard from lately."""
    nodes = map(cluster.nodes.__getitem__, planning.collector_nodes(run, cluster))
    return all(now - node.heard_at <= cluster.max_silence_s(node) for node in nodes)


def owner_asks(run: Run, rule: str) -> bool:
    """Whether the run's owner has asked for it to be cancelled when this rule fires."""
    return rule in run.auto_cancel or rule_class(rule).owner_wants_cancel(run)
