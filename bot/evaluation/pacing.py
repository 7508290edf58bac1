"""Limits how often a wide run gets an evaluation that looks at all of its nodes.

A run is evaluated whenever one of its nodes has new events. Finding that it is healthy takes the
same time at any width, but describing a breach, or applying a policy, reads every node. Doing that
after each node's events would take a time that grows with the square of the width.
"""

from collections.abc import Container
from dataclasses import dataclass

from bot.state.run import Run

_TIMES_PER_POLL = 8


@dataclass(slots=True)
class _Pace:
    """What has happened to a run since all of its rules were last evaluated."""

    advanced_s: float  # when it had last made progress by then, on its watched clock
    evaluated: set[str]  # the rules that have had to read all its nodes
    reports: int = 0  # how many times one of its nodes has had new events


class Pacing:
    """Decides which of a wide run's rules must wait. A new breach of a quick rule never does."""

    def __init__(self, slow_rules: set[str]) -> None:
        """`slow_rules` names the rules that read every node even if the run is healthy."""
        self._slow_rules = slow_rules
        self._paces: dict[str, _Pace] = {}  # by the run's id

    def rules_to_skip(self, run: Run, reports: int) -> Container[str]:
        """Record that this many of the run's nodes have new events, and return the rules to skip.

        All are due again once an eighth of its nodes have reported, or it has made progress.
        """
        if not run.is_wide:
            return ()
        pace = self._paces.get(run.id)
        if pace and pace.advanced_s == run.rhythm.advanced_s:
            pace.reports += reports
            if pace.reports * _TIMES_PER_POLL < len(run.summary.live_nodes):
                return pace.evaluated
        self._paces[run.id] = _Pace(run.rhythm.advanced_s, set(self._slow_rules))
        return ()

    def note_finding(self, run: Run, rule: str) -> None:
        """Record that the rule is breached for the run, or has an alert open on it."""
        if pace := self._paces.get(run.id):
            pace.evaluated.add(rule)

    def prune(self, run_ids: Container[str]) -> None:
        """Forget all runs but these."""
        self._paces = {key: pace for key, pace in self._paces.items() if key in run_ids}
