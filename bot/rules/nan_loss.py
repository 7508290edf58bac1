"""`nan_loss`: the loss is NaN or infinite, and the run trains on."""

import math

from bot.rules.base import Finding, Moment, RunRule, Verdict
from bot.state import phrases
from bot.state.run import Run
from collectors.units import MINUTE

# By how many came in a row. Mixed precision can overflow for one step and recover.
_WAIT_S = {1: 15 * MINUTE, 2: MINUTE}


class NanLoss(RunRule):
    def judge(self, run: Run, at: Moment) -> Finding:
        training = run.training
        if training.loss is None or not training.bad_losses:
            return Finding(Verdict.CLEAR, "Its loss is a number again.")
        loss = "NaN" if math.isnan(training.loss) else "infinite"
        evidence = (
            f"Its loss is {loss}, so it is no longer learning, and new checkpoints may be spoilt.",
            "Try an earlier checkpoint with a lower learning rate, gradient clipping or bf16.",
        )
        headline = f"{phrases.whose(run)} has a NaN loss on {phrases.hosts(run)}"
        return Finding(
            Verdict.BREACHED, headline, evidence, wait_s=_WAIT_S.get(training.bad_losses, 0)
        )
