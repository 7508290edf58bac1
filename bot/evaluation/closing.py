"""Closes each run that has ended: resolves its alerts, reports its ending, and records it."""

from collections.abc import Callable, Iterable, Iterator

from bot.accounting.accountant import Accountant
from bot.accounting.ended_run import EndedRun
from bot.alerts.alert import run_key
from bot.alerts.ending_groups import EndingGroups
from bot.alerts.endings import lasted_long_enough, resolution_text
from bot.evaluation.evaluator import EngineParts, Evaluator, RuleChange
from bot.people.roster import Roster
from bot.rules.registry import rule_class
from bot.state.run import Run
from bot.text.cards import Notice


class RunCloser:
    """Takes the cluster's ended runs, each once, and yields the changes that their ends cause."""

    def __init__(
        self,
        parts: EngineParts,
        evaluator: Evaluator,
        accountant: Accountant,
        notices_of: Callable[[Run], Iterable[Notice]],
    ) -> None:
        """`notices_of` words the ending of a run that no alert has reported."""
        self._config, self._cluster, self._board = parts.config, parts.cluster, parts.board
        self._alerts, self._cancels, self._failures = parts.alerts, parts.cancels, parts.failures
        self._evaluator, self._accountant, self._notices_of = evaluator, accountant, notices_of
        self._ending_groups, self._roster = EndingGroups(), Roster(parts.config, parts.board)

    def close_ended(self, now: float) -> Iterator[RuleChange | EndedRun]:
        """Close and record the runs whose outcome has become final."""
        yield from self._accountant.take_records()
        for run in self._cluster.take_ended(now):
            yield from self._failures.isolated("Closing a run", self._close_run(run, now))
            yield from self._failures.isolated("Recording a run", self._accountant.close(run))
            yield run

    def prune(self, now: float) -> None:
        self._ending_groups.prune(now)

    def _close_run(self, run: Run, now: float) -> Iterator[RuleChange]:
        """Evaluate an ended run one last time, resolve its alerts, and report its ending."""
        if cancel := self._cancels.stopped_by(run):
            cause = "restart" if cancel.restart and cancel.run == run.id else "gpuward"
            run.outcome, run.stopped_by, run.requeued = "cancelled", cause, False
        key, failed = run_key(run.id), run.outcome == "failed"
        # An alert that can no longer fire must not inhibit the one about the run's failure.
        for name in self._evaluator.run_rules:
            if (alert := self._alerts.get(name, key)) and alert.state == "pending":
                yield from self._evaluator.drop(alert, now)
        yield from self._evaluator.judge_run(run, now)
        firing = self._alerts.firing_on(key)
        # If no alert reports the failure, the reply that resolves another alert must report it.
        urgent = failed and not any(rule_class(name).judges_endings for name in firing)
        for name, rule in self._evaluator.run_rules.items():
            stays_open = failed and rule.judges_endings and name in firing
            if (alert := self._alerts.get(name, key)) and not stays_open:
                yield from self._evaluator.close(alert, resolution_text(run), now, urgent=urgent)
        # The owner of a halted run learns of its end from the alert's thread.
        was_halted = any(rule_class(name).means_halted for name in firing)
        if not was_halted and not (failed and firing) and self._should_report_ending(run):
            yield from (self._grouped(run, notice, now) for notice in self._notices_of(run))
        yield from self._evaluator.restart_policies.note_ended(run, now)

    def _grouped(self, run: Run, notice: Notice, now: float) -> Notice:
        if not self._config.slack.bot_token:
            return notice  # a terminal cannot edit a message, so it gets a line for each run
        in_channel = not (run.user and self._roster.entry(run.user))
        return self._ending_groups.add(run, notice, now, in_channel=in_channel)

    def _should_report_ending(self, run: Run) -> bool:
        settings = self._config.alerts
        # Without Slack the notice is only a line in the terminal, so even short runs get one.
        long_enough = not self._config.slack.bot_token or lasted_long_enough(run, settings)
        muted = any(mute.kind == "run" and mute.target == run.id for mute in self._board.mutes)
        return settings.endings and not muted and long_enough
