"""`idle`: the run holds GPU memory and does nothing with it."""

from typing import ClassVar

from bot.cards import Audience
from bot.clock import time_of_day
from bot.rules.base import UNKNOWN, Finding, Moment, RunRule, Verdict
from bot.state import phrases
from bot.state.run import Run
from collectors.settings import PositiveDuration
from collectors.units import format_duration, format_mib

_WORKING = Finding(Verdict.CLEAR, "It is working again.")
_LET_GO = Finding(Verdict.CLEAR, "It has let go.")


class Idle(RunRule):
    after: PositiveDuration = 3600

    inhibited_by: ClassVar[tuple[str, ...]] = ("stall", "failed", "gpu_fault")

    audience: ClassVar[Audience] = "direct"

    def judge(self, run: Run, at: Moment) -> Finding:
        if run.model_server or run.idle_s < self.after:
            if run.gpus and run.rhythm.load == "work" and not run.own_work:
                return UNKNOWN
            return _WORKING if run.gpus else _LET_GO
        if run.rhythm.load != "idle":
            return UNKNOWN
        held_mib = at.cluster.memory_mib(run)
        evidence = (
            f"It holds {format_mib(held_mib) if held_mib else 'GPU memory'}, and has done no GPU "
            f"work for {format_duration(run.idle_s)}, since {time_of_day(at.now - run.idle_s)}.",
            *["It is suspended."] * run.suspended,
            "If it is not needed, closing it frees the GPU for others.",
        )
        headline = f"{phrases.whose(run)} is idle on {phrases.hosts(run)}"
        return Finding(Verdict.BREACHED, headline, evidence)
