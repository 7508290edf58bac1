"""`idle`: the run holds GPU memory and does nothing with it."""

from typing import ClassVar

from bot.clock import time_of_day
from bot.rules.base import UNKNOWN, EvalContext, Finding, RunRule, Verdict
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Audience
from collectors.common.settings import PositiveDuration
from collectors.common.units import format_duration, format_mib

_WORKING = Finding(Verdict.CLEAR, "It is working again.")
_RELEASED = Finding(Verdict.CLEAR, "The run has released its GPUs.")


class Idle(RunRule):
    """Reminds the owner, in a direct message, of a run that has done no GPU work for `after`."""

    after: PositiveDuration = 3600

    inhibited_by: ClassVar[tuple[str, ...]] = ("stall", "failed", "gpu_fault", "needs_input")
    audience: ClassVar[Audience] = "direct"

    def judge(self, run: Run, at: EvalContext) -> Finding:
        if run.model_server or run.idle_s < self.after:
            if run.gpus and run.rhythm.load == "work" and not run.own_work:
                return UNKNOWN  # the work may be that of another run on the same GPU
            return _WORKING if run.gpus else _RELEASED
        if run.rhythm.load != "idle":
            return UNKNOWN
        held_mib = at.cluster.memory_mib(run)
        evidence = [
            f"It holds {format_mib(held_mib) if held_mib else 'GPU memory'}, and has done no GPU "
            f"work for {format_duration(run.idle_s)}, since {time_of_day(at.now - run.idle_s)}."
        ]
        if run.suspended:
            evidence.append("It is suspended.")
        evidence.append("If it is not needed, closing it frees the GPU for others.")
        headline = f"{phrases.whose(run)} is idle on {phrases.hosts(run)}"
        return Finding(Verdict.BREACHED, headline, tuple(evidence))

    def accept_as_normal(self, run: Run) -> str:
        run.settled.append("idle")
        return "This run will not be reminded again."
