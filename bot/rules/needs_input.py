"""`needs_input`: the run holds GPUs while it waits for a person, in a debugger or at a prompt."""

from typing import ClassVar

from bot.clock import time_of_day
from bot.rules.base import CLEAR, EvalContext, Finding, RunRule, Verdict
from bot.state.run import Run
from bot.text import phrases
from bot.text.cards import Audience
from collectors.common.settings import PositiveDuration
from collectors.common.units import MINUTE, format_duration

_MOVED_ON = Finding(Verdict.CLEAR, "It is no longer waiting.")


class NeedsInput(RunRule):
    """Tells the owner, in a direct message, of a run that has waited for them for `after`."""

    after: PositiveDuration = 15 * MINUTE

    audience: ClassVar[Audience] = "direct"
    means_halted: ClassVar[bool] = True

    def judge(self, run: Run, at: EvalContext) -> Finding:
        if run.interactive or run.model_server:
            return CLEAR
        waited_s = run.rhythm.prompt_s
        if waited_s < self.after or not (run.waiting_in and run.gpus):
            return _MOVED_ON
        evidence = (
            f"It has waited in {run.waiting_in} for {format_duration(waited_s)}, since "
            f"{time_of_day(at.now - waited_s)}, and is holding {phrases.gpus(run.gpus.values())}.",
            "Answer it to let it go on, or close it to free the GPUs for others.",
        )
        headline = f"{phrases.whose(run)} is waiting for you on {phrases.hosts(run)}"
        return Finding(Verdict.BREACHED, headline, evidence)

    def accept_as_normal(self, run: Run) -> str:
        run.settled += ["needs_input", "idle"]
        return "This run will not be reminded again."
