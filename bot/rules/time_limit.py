"""`time_limit`: the job's time limit is near, and reaching it would lose substantial work."""

from typing import ClassVar

from bot.clock import time_of_day
from bot.rules.base import CLEAR, UNKNOWN, EvalContext, Finding, RunRule, Verdict
from bot.state.run import Run
from bot.text import phrases
from collectors.common.settings import Duration, PositiveDuration
from collectors.common.units import format_duration

_EXTENDED = Finding(Verdict.CLEAR, "Its time limit has been extended.")


class TimeLimit(RunRule):
    """Fires `before` the job's time limit, if at least `unsaved_over` of work would be lost."""

    before: PositiveDuration = 1800
    unsaved_over: Duration = 900

    save_before_cancel: ClassVar[bool] = True

    def judge(self, run: Run, at: EvalContext) -> Finding:
        if run.job is None or run.interactive or run.model_server:
            return CLEAR
        if (job := at.cluster.job_of(run)) is None:
            return UNKNOWN
        if job.ends_by is None or job.ends_by - at.now > self.before:
            return _EXTENDED
        left_s, eta_s = job.ends_by - at.now, run.training.eta_s
        lost_s = job.ends_by - _last_save_before(job.ends_by, run, at.now)
        if lost_s < self.unsaved_over and not at.firing:
            return CLEAR
        if (save := run.training.last_save) and job.ends_by - save.at < self.unsaved_over:
            return Finding(Verdict.CLEAR, "It has saved.")
        # A run may finish in time. A run with no ETA and no checkpoint may have nothing to lose.
        if (eta_s is None and save is None) or (eta_s is not None and eta_s < left_s):
            return UNKNOWN
        evidence = (
            f"Job {job.id} will be stopped at {time_of_day(job.ends_by)}, which would throw away "
            f"about {format_duration(lost_s)} of work.",
            "Save and cancel it, or have the limit raised.",
        )
        headline = (
            f"{phrases.whose(run)} on {phrases.hosts(run)} reaches its time limit "
            f"in {format_duration(left_s)}"
        )
        return Finding(Verdict.BREACHED, headline, evidence)


def _last_save_before(limit: float, run: Run, now: float) -> float:
    """Predict the time of the last save before `limit`, from the interval between saves so far."""
    save, gap_s = run.training.last_save, run.training.save_gap_s(run.started)
    last = max(run.started, save.at if save else 0)
    if not gap_s or now - last > 2 * gap_s:
        return last
    return last + (limit - last) // gap_s * gap_s
