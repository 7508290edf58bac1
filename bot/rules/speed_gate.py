"""`speed_gate`: a trial run's epochs take longer than its owner will accept."""

from statistics import fmean
from typing import Self

from pydantic import model_validator

from bot.rules.base import CLEAR, UNKNOWN, EvalContext, Finding, RunRule, Verdict
from bot.state.run import Run
from bot.state.training import TRIAL_EPOCHS
from bot.text import phrases
from collectors.common.settings import PositiveDuration

# A run that is still between the two limits after this many epochs has missed the gate.
_EPOCHS_TO_DECIDE = 8


class SpeedGate(RunRule):
    """Passes a run whose epochs average `keep_under` or less, and fires at `cancel_over` or more.

    Limits that the owner set for the run replace both of these settings.
    """

    keep_under: PositiveDuration | None = None
    cancel_over: PositiveDuration | None = None

    @model_validator(mode="after")
    def _limits_in_order(self) -> Self:
        if self.keep_under and self.cancel_over and self.keep_under > self.cancel_over:
            raise ValueError("keep_under must not be above cancel_over")
        return self

    @classmethod
    def owner_wants_cancel(cls, run: Run) -> bool:
        return run.keep_under_s is not None or run.cancel_over_s is not None

    def judge(self, run: Run, at: EvalContext) -> Finding:
        keep_s, cancel_s = run.keep_under_s, run.cancel_over_s
        if keep_s is None and cancel_s is None:
            keep_s, cancel_s = self.keep_under, self.cancel_over
        if keep_s is None and cancel_s is None:
            return CLEAR
        training = run.training
        if run.log_in_doubt or training.trial_epochs < TRIAL_EPOCHS:
            return UNKNOWN
        mean_s = round(fmean(training.trial_times), 6)
        measured = f"Its last {TRIAL_EPOCHS} epochs took {mean_s:.1f} s on average"
        if keep_s is not None and mean_s <= keep_s:
            return Finding(Verdict.CLEAR, f"{measured}, within {keep_s:g} s: keep it.", final=True)
        if cancel_s is not None and mean_s >= cancel_s:
            reason = f"{measured}, at or over {cancel_s:g} s."
        elif keep_s is not None and training.trial_epochs >= _EPOCHS_TO_DECIDE:
            reason = f"{measured}, still over {keep_s:g} s after {training.trial_epochs} epochs."
        else:
            return Finding(Verdict.CLEAR, f"{measured}.")
        headline = f"{phrases.whose(run)} on {phrases.hosts(run)} has missed its speed gate"
        return Finding(Verdict.BREACHED, headline, (reason,))
