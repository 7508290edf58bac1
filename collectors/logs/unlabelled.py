"""Recognises epochs and steps that have no label, from how they change between lines."""

from dataclasses import replace
from typing import NamedTuple

from collectors.logs import labels
from collectors.logs.counters import Counters
from collectors.logs.figures import Count, Statement
from collectors.logs.layouts import MAX_UNNAMED_EPOCHS


class UnlabelledEpochs(NamedTuple):
    """What a log has shown about the unlabelled fraction beside its losses.

    The fraction in `[ Valid | 003/040 ] loss = 0.6` may count steps, evaluation batches or epochs.
    It counts epochs if it rises by one after most of a progress bar, or after an evaluation's line
    has repeated it.
    """

    last: tuple[int, int] | None = None  # the latest fraction, as (done, total)
    epoch_passed: bool = (
        False  # there has been a nearly full bar or a repeating evaluation since then
    )
    total: int | None = None  # the total of the fraction that is known to count epochs

    def after(self, said: Statement) -> "UnlabelledEpochs":
        """Return the state after one line."""
        if said.fraction is None:
            bar = said.count or said.side
            if self.epoch_passed or not (bar and bar.bar and bar.total and self.last):
                return self
            # A bar that is redrawn seldom, or cleared at its end, may never be shown full. One that
            # is as long as the fraction may count the same steps.
            passed = bar.done >= bar.total * (1 if bar.total == self.last[1] else 0.8)
            return self._replace(epoch_passed=True) if passed else self
        done, total = said.fraction
        if said.fraction == self.last:
            return self._replace(epoch_passed=self.epoch_passed or said.evaluation)
        counts_epochs = self.epoch_passed and self.last == (done - 1, total)
        return UnlabelledEpochs(said.fraction, False, total if counts_epochs else self.total)


class UnlabelledSteps(NamedTuple):
    """What a log has shown about the bare number before its losses, as in `420 | loss 4.06`.

    It may be a rank, a time or a size. It is the step once it has risen twice by the same round
    number, as a step that is printed at intervals does.
    """

    last: int = 0
    rise: int = 0
    proven: bool = False

    def after(self, number: int) -> "UnlabelledSteps":
        """Return the state after a line with this number."""
        if not (rise := number - self.last):
            return self
        steady = rise == self.rise and rise > 0 and rise % 5 == 0
        return UnlabelledSteps(number, rise, self.proven or steady)

    def as_count(self, leader: Count | None) -> Count | None:
        """Return the number as a count, unless it is unproven or disagrees with a better step."""
        count = Count("bare number", labels.STEP, self.last, None)
        agrees = leader is None or leader.source == count.source
        agrees |= leader is not None and self.last - leader.done in (0, self.rise)
        return count if self.proven and agrees else None


class Unlabelled:
    """The unlabelled numbers of one log.

    Attributes are replaced and never changed in place, so a shallow copy is independent.
    """

    def __init__(self) -> None:
        self._epochs = UnlabelledEpochs()
        self._steps = UnlabelledSteps()
        self._lone_fraction: Count | None = None  # the previous line was only `-- 760 / 2297 --`

    def interpret(self, said: Statement, counters: Counters, *, has_epochs: bool) -> None:
        """Set the statement's epoch or count from a number that the log has shown to be one."""
        if not has_epochs or self._epochs.total is not None:
            self._take_epoch(said, counters)
        above, self._lone_fraction = self._lone_fraction, _lone_fraction(said)
        if said.loss is None or said.count:
            return
        if said.bare_number is not None:
            self._steps = self._steps.after(said.bare_number)
            said.count = self._steps.as_count(counters.leader.count if counters.leader else None)
        # A small fraction may count epochs, unless the log labels those.
        elif above and said.epoch is None and (has_epochs or _is_too_long_for_epochs(above)):
            said.count = replace(above, rank=labels.BATCH)

    def _take_epoch(self, said: Statement, counters: Counters) -> None:
        self._epochs = self._epochs.after(said)
        if said.fraction and said.fraction[1] == self._epochs.total:
            said.epoch, said.total_epochs = said.fraction
            if said.count:
                counters.forget(said.count.source)
            said.count = said.side = None


def _lone_fraction(said: Statement) -> Count | None:
    """Return the line's fraction, if it has no name and the line reports nothing else."""
    if said.side is None or said.side.bar or said.evaluation or said.has_result:
        return None
    return None if said.side.name else said.side


def _is_too_long_for_epochs(fraction: Count) -> bool:
    return (fraction.total or 0) > MAX_UNNAMED_EPOCHS
