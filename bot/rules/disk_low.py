"""`disk_low`: the run's next checkpoint will not fit."""

from typing import ClassVar

from bot.rules.base import UNKNOWN, EvalContext, Finding, RunRule, Verdict
from bot.state.run import Run
from bot.text import phrases
from collectors.common.units import MIB, format_mib

# The alert resolves only with room for this many checkpoints, so that it does not flap.
_CHECKPOINTS_TO_CLEAR = 1.2


class DiskLow(RunRule):
    """Fires when the free space where a run saves is less than the size of its last checkpoint."""

    inhibited_by: ClassVar[tuple[str, ...]] = ("failed",)

    @property
    def wait_s(self) -> float:
        # A trainer deletes its old checkpoint after writing the new one, so space is briefly low.
        return 30

    def judge(self, run: Run, at: EvalContext) -> Finding:
        save, free = run.training.last_save, run.free_bytes
        if save is None or not save.size_bytes or free is None or run.training.reached_total:
            return UNKNOWN
        needed = save.size_bytes
        if run.rhythm.saving and (in_progress := run.training.unfinished_save):
            needed -= in_progress.size_bytes or 0
        if free < needed:
            evidence = (
                f"Its last checkpoint took {format_mib(save.size_bytes / MIB)}, and only "
                f"{format_mib(free / MIB)} is free there. Make room before it saves again.",
            )
            nodes = phrases.hosts(run)
            headline = f"{phrases.whose(run)} on {nodes} has no disk space for its next checkpoint"
            return Finding(Verdict.BREACHED, headline, evidence)
        if at.firing and free < _CHECKPOINTS_TO_CLEAR * save.size_bytes:
            return UNKNOWN
        return Finding(Verdict.CLEAR, f"{format_mib(free / MIB)} is free now.")
