"""Recognises a run that is started again and again, and fails in the same way each time."""

import re
from collections.abc import Iterable, Mapping

from bot.alerts.alert import Alert
from bot.rules.registry import rule_class
from bot.state.pod_endings import is_in_workload
from bot.state.run import Run
from bot.state.run_options import options_of
from collectors.common.units import MINUTE

# A loop or a scheduler starts the next attempt within this time. After a longer gap a person has
# probably tried a fix, and must hear that it has failed.
_MAX_GAP_S = 5 * MINUTE
_MAX_POD_GAP_S = 8 * MINUTE  # Kubernetes waits for up to 6 minutes, and the pod must then start
# A run's end is noticed at the next poll, by when its successor may have been running for a while.
_OVERLAP_S = 30.0
_CHANGED_BY_LOOPS = re.compile("seed|attempt|retry", re.IGNORECASE)  # in the name of an option


class CrashLoops:
    """The latest failure of each command, for as long as its alert is open."""

    def __init__(self, alerts: Iterable[Alert], runs: Mapping[str, Run]) -> None:
        self._runs = runs
        self._latest: dict[tuple[object, ...], Alert] = {}
        for alert in sorted(alerts, key=lambda each: each.fired_at or 0):
            if alert.state == "firing" and (run := runs.get(alert.subject.run or "")):
                self.note(alert, run)

    def note(self, alert: Alert, run: Run) -> Alert | None:
        """Record an alert that has fired. If it repeats an earlier failure, return that alert."""
        if not rule_class(alert.rule).judges_endings:
            return None
        key = (alert.rule, alert.audience, *_attempt_key(run))
        earlier, self._latest[key] = self._latest.get(key), alert
        if earlier is None or earlier.state != "firing" or earlier.storm:
            return None
        before = self._runs.get(earlier.subject.run or "")
        return earlier if before and _follows(run, before) else None

    def prune(self) -> None:
        self._latest = {key: each for key, each in self._latest.items() if each.state == "firing"}


def cause_of(run: Run) -> str:
    """A key that is the same for runs that have failed in the same way."""
    # Only the exception's type is compared, because its text often holds sizes and addresses.
    error = f"{run.error.kind} {run.error.text.partition(':')[0]}" if run.error else ""
    return f"{run.signal} {error}"


def _attempt_key(run: Run) -> tuple[object, ...]:
    """What all attempts of one loop share. An array's tasks have one command, but are no loop."""
    if is_in_workload(run):
        # Its container may live too briefly for its log to be read, so its crashes can look unlike.
        kind = run.error.kind if run.error else None
        return run.user, run.job, kind if kind in ("evicted", "time_limit") else None
    # A loop may give each attempt its own seed, port, output folder or checkpoint to resume from.
    options = frozenset(
        (key, value)
        for key, value in options_of(run).items()
        if not key.is_place and not _CHANGED_BY_LOOPS.search(key.option)
    )
    return run.user, run.name, options, run.job if run.array else None, cause_of(run)


def _follows(run: Run, before: Run) -> bool:
    """Whether the run took the place of the earlier one, and did not run beside it."""
    if before.ended_at is None:
        return False
    began = run.started
    if is_in_workload(run):  # a workload is one run at a time
        return began - before.ended_at <= _MAX_POD_GAP_S
    if run.hosts == before.hosts and run.ended_at:
        # A process may wait for its turn long before it reaches a GPU and is first seen.
        began = max(began, run.ended_at - run.rhythm.watched_s)
    overlap_s = min(_OVERLAP_S, (before.ended_at - before.started) / 2)
    return -overlap_s <= began - before.ended_at <= _MAX_GAP_S
