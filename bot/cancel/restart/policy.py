"""Restarts a run automatically on an alert, if an admin or the run's owner has set a policy."""

from collections.abc import Iterator

from bot.alerts.lifecycle import Lifecycle
from bot.cancel.manager import CancelChange, CancelManager
from bot.cancel.policy import all_nodes_report
from bot.cancel.record import Cancel, Policy
from bot.cancel.restart import planning
from bot.config import CancelSettings
from bot.rules.base import Finding, Verdict
from bot.rules.failed import cause
from bot.rules.registry import FAILED, RESTART_RULES
from bot.state.cluster import Cluster
from bot.state.run import Run

MAX_WITHOUT_SAVE = 3
_MIN_GROWING_WAIT_S = 5.0  # so that the waits grow even if `cancel.grace` is 0
# A person, or a script of theirs, sends these to stop a run.
_DELIBERATE_SIGNALS = ("SIGINT", "SIGTERM", "SIGQUIT")


class RestartPolicies:
    """Warns of an automatic restart, and carries it out after `cancel.grace`."""

    def __init__(
        self, settings: CancelSettings, cluster: Cluster, cancels: CancelManager, alerts: Lifecycle
    ) -> None:
        self._alerts = alerts
        self._settings, self._cluster, self._cancels = settings, cluster, cancels

    def note(
        self, run: Run, rule: str, finding: Finding, now: float, *, firing: bool
    ) -> list[CancelChange]:
        """Apply a finding on a live run, which is stopped only by a breach after the grace."""
        if run.ended_at is not None or not self._covers(run, rule):
            return []
        breached = firing and finding.verdict is Verdict.BREACHED
        breached = breached and all_nodes_report(run, self._cluster, now)
        cancel = self._cancels.active_on(run.id)
        if cancel is None:
            is_due = breached and not run.restart_tried
            return self._begin(run, rule, " ".join(finding.evidence[:2]), now) if is_due else []
        if not (cancel.restart and cancel.policy and cancel.is_warning_for(rule)):
            return []
        if not firing:
            run.restart_tried = False
            return self._cancels.conclude(cancel, "called_off", "the alert is over", now)
        if breached and run.rhythm.watched_s >= cancel.policy.acts_at_s:
            return self._proceed(cancel, run, now)
        return []

    def note_ended(self, run: Run, now: float) -> list[CancelChange]:
        """Apply a run's final outcome. A hang that ends in a crash keeps its restart."""
        crashed = run.outcome == "failed" and run.signal not in _DELIBERATE_SIGNALS
        cancel = self._cancels.active_on(run.id)
        if cancel and cancel.restart and cancel.policy and cancel.stage in ("checking", "warning"):
            # SIGKILL is also how a person ends a run that hangs.
            if crashed and (run.signal != "SIGKILL" or self._covers(run, FAILED)):
                return []
            return self._cancels.conclude(cancel, "called_off", "the run has ended", now)
        if cancel or not crashed or run.restart_tried or not self._covers(run, FAILED):
            return []
        return self._begin(run, FAILED, " ".join(cause(run)[:2]), now)

    def tick(self, now: float) -> Iterator[CancelChange]:
        """Restart the ended runs whose grace period is over."""
        for cancel in self._cancels.restart_warnings():
            run = self._cluster.runs.get(cancel.run or "")
            if run is None:
                yield from self._cancels.conclude(cancel, "called_off", "the run has ended", now)
            elif run.concluded and now >= (cancel.deadline or 0):
                yield from self._proceed(cancel, run, now)

    def _covers(self, run: Run, rule: str) -> bool:
        by_admin = rule in self._settings.auto_restart and not (run.quiet or run.outsider)
        asked = by_admin or (rule in run.auto_restart and rule in RESTART_RULES)
        return asked and self._settings.allow_restart and not (run.ignored or run.before_gpus)

    def _begin(self, run: Run, rule: str, reason: str, now: float) -> list[CancelChange]:
        # A policy gets one attempt per run, so that calling it off is final.
        run.restart_tried = True
        earlier, wait_s = planning.restarts_without_save(run), self._settings.grace
        if earlier:
            wait_s = max(wait_s, _MIN_GROWING_WAIT_S) * 2**earlier
        policy = Policy(rule, reason, run.rhythm.watched_s + wait_s, wait_s, self._settings.dry_run)
        owner_asks = rule in run.auto_restart
        restart = planning.new_restart(run, self._alerts)
        restart.avoid = planning.faulty_nodes(run, self._cluster)
        # An admin's policy meets many runs that cannot resume. Only the audit log lists those.
        restart.announced = owner_asks or bool(run.restarts)
        by = f"{run.user}'s {rule} policy" if owner_asks else f"the {rule} policy"
        _, changes = self._cancels.begin_restart(
            run, restart, "now", by, now, by_owner=False, policy=policy, refusal=self._refusal(run)
        )
        return changes

    def _proceed(self, cancel: Cancel, run: Run, now: float) -> list[CancelChange]:
        if refusal := self._refusal(run):
            return self._cancels.conclude(cancel, "refused", refusal, now)
        if self._settings.dry_run or (cancel.policy and cancel.policy.dry_run):
            return self._cancels.conclude(cancel, "dry_run", "", now)
        return self._cancels.proceed(cancel, run, now)

    def _refusal(self, run: Run) -> str | None:
        if error := planning.lasting_error(run):
            return f"{error}, which would only happen again"
        if (earlier := planning.restarts_without_save(run)) >= MAX_WITHOUT_SAVE:
            return f"it has been restarted {earlier} times in a row without a new checkpoint"
        return planning.refusal(run, self._cluster)
