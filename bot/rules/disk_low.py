"""`disk_low`: the run's next checkpoint will not fit."""

from typing import ClassVar

from bot.rules.base import UNKNOWN, Finding, Moment, RunRule, Verdict
from bot.state import phrases
from bot.state.run import Run
from collectors.units import MIB, format_mib

_ROOM_TO_CLEAR = 1.2


class DiskLow(RunRule):
    inhibited_by: ClassVar[tuple[str, ...]] = ("failed",)

    @property
    def wait_s(self) -> float:
        return 30  # a trainer deletes an old checkpoint only after writing the new one

    def judge(self, run: Run, at: Moment) -> Finding:
        save, free = run.training.last_save, run.free_bytes
        if save is None or not save.size_bytes or free is None or run.training.reached_total:
            return UNKNOWN
        begun = run.training.unfinished_save if run.rhythm.saving else None
        needed = save.size_bytes - ((begun.size_bytes or 0) if begun else 0)
        if free < needed:
            evidence = (
                f"Its last checkpoint took {format_mib(save.size_bytes / MIB)}, and only "
                f"{format_mib(free / MIB)} is free there. Make room before it saves again.",
            )
            nodes = phrases.hosts(run)
            headline = f"{phrases.whose(run)} on {nodes} has no disk space for its next checkpoint"
            return Finding(Verdict.BREACHED, headline, evidence)
        if at.firing and free < _ROOM_TO_CLEAR * save.size_bytes:
            return UNKNOWN
        return Finding(Verdict.CLEAR, f"{format_mib(free / MIB)} is free now.")
