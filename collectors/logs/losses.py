"""Keeps the latest training loss, and recognises a NaN loss that is printed as 0."""

import math
from typing import NamedTuple


class Losses(NamedTuple):
    """The latest training loss of one log.

    Hugging Face's Trainer, and loops that skip a bad batch, leave NaN losses out of the mean that
    they print. A run that has diverged then prints a loss of 0. A NaN gradient norm or evaluation
    loss gives it away. Either is harmless beside any other training loss.
    """

    printed: float | None = None
    suspect: int = 0  # how many of the latest losses in a row were 0, NaN or infinite
    bad: int = 0  # how many of the latest losses in a row were NaN or infinite, or stood for NaN
    evaluation_is_nan: bool = False  # the latest evaluation loss was NaN

    @property
    def printed_as_zero(self) -> bool:
        """Whether the latest loss is a 0 that stands for NaN."""
        return self.printed == 0 and self.bad > 0

    @property
    def value(self) -> float | None:
        return math.nan if self.printed_as_zero else self.printed

    def with_loss(self, loss: float, *, nan_gradient: bool = False) -> "Losses":
        """Return the state after a training loss. `nan_gradient` describes the same step."""
        if loss and math.isfinite(loss):
            return Losses(loss, 0, 0, self.evaluation_is_nan)
        is_bad = loss != 0 or nan_gradient or self.evaluation_is_nan
        return Losses(loss, self.suspect + 1, self.bad + 1 if is_bad else 0, self.evaluation_is_nan)

    def with_evaluation(self, loss: float) -> "Losses":
        """Return the state after an evaluation loss."""
        if not math.isnan(loss):
            return self._replace(evaluation_is_nan=False)
        return self._replace(evaluation_is_nan=True, bad=self.suspect)
