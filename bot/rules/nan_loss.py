"""`nan_loss`: the loss is NaN or infinite, and the run keeps training."""

import math

from bot.rules.base import EvalContext, Finding, RunRule, Verdict
from bot.state.run import Run
from bot.text import phrases
from collectors.common.units import MINUTE

# How long to wait, by the number of bad losses in a row. Mixed precision can overflow for one step
# and recover. Three or more in a row fire at once.
_WAIT_S = {1: 15 * MINUTE, 2: MINUTE}
_A_NUMBER = Finding(Verdict.CLEAR, "Its loss is a number again.")


class NanLoss(RunRule):
    """Fires when the run's latest loss is NaN or infinite, and stays so."""

    def judge(self, run: Run, at: EvalContext) -> Finding:
        training = run.training
        if training.loss is None or not training.bad_losses:
            return _A_NUMBER
        loss = "NaN" if math.isnan(training.loss) else "infinite"
        if training.loss_printed_as_zero:
            loss += " (its log prints 0, beside a NaN evaluation loss or gradient norm)"
        evidence = (
            f"Its loss is {loss}, so it is no longer learning, and new checkpoints may be spoilt.",
            "Try an earlier checkpoint with a lower learning rate, gradient clipping or bf16.",
        )
        headline = f"{phrases.whose(run)} has a NaN loss on {phrases.hosts(run)}"
        return Finding(
            Verdict.BREACHED, headline, evidence, wait_s=_WAIT_S.get(training.bad_losses, 0)
        )
