"""Folding lines' statements into how far training has come."""

import copy
import math
from itertools import pairwise

from collectors.logs import labels
from collectors.logs.counters import Counters
from collectors.logs.reading import MOST_EPOCH_TIMES, Reading, latest_metrics
from collectors.logs.statement import PLAIN_BAR, Count, Statement

_MOST_SIDE_COUNTERS = 16


class Progress:
    """Attributes are replaced and never changed in place, which makes `copy` cheap."""

    def __init__(self) -> None:
        self.under_evaluation_heading = False
        self.users_total: int | None = None
        self._counters = Counters()
        self._epoch: float | None = None
        self._unsure_epoch: float | None = None
        self._total_epochs: int | None = None
        self._fractional_epochs = False
        self._epoch_reported = False  # the epoch's closing line has been seen
        self._epoch_times: tuple[tuple[float, float], ...] = ()
        self._bad_losses = 0
        self._loss: float | None = None
        self._loss_rank = 0
        self._loss_has_step = False
        self._summarised = False
        self._metrics: dict[str, float] = {}
        self._side_counts: dict[str, int] = {}
        self._side_work = 0

    def copy(self) -> "Progress":
        twin = copy.copy(self)
        twin._counters = copy.copy(self._counters)
        return twin

    @property
    def position(self) -> tuple[int | None, float | None, str]:
        """Changes when training advances."""
        if leader := self._counters.leader:
            # Buffered lines bring their fractions of epochs long after the step.
            return leader.count.done, self._whole_epoch, ""
        return None, self._epoch, repr(self._loss)

    @property
    def begun(self) -> bool:
        return bool(self._counters.leader) or self._epoch is not None or self._loss is not None

    @property
    def led_by_bar(self) -> bool:
        return bool((leader := self._counters.leader) and leader.count.bar)

    @property
    def bar_is_short(self) -> bool:
        leader = self._counters.leader
        return bool(leader and leader.count.bar and not leader.within_epoch and not leader.full)

    @property
    def _whole_epoch(self) -> float | None:
        return None if self._fractional_epochs else self._epoch

    def take(self, said: Statement) -> None:
        if said.count and said.epoch is None and self._counters.is_stray(said.count):
            said = Statement(side=said.count, metrics=said.metrics)
        bare = said.count is None and said.epoch is None and not said.says_training
        # A loss with nothing beside it, where training's comes with a step, is something else's.
        if said.loss is not None and (
            (bare and self.under_evaluation_heading)
            or (bare and self._loss_has_step and math.isfinite(said.loss))
            or (self._summarised and said.count is None and said.epoch is None)
            or (said.loss_rank == labels.PART_LOSS and (bare or self._loss_rank > said.loss_rank))
        ):
            said.loss = None
        self.under_evaluation_heading = said.evaluation and not (said.metrics or said.side)
        before = self.position
        self._take_epoch(said)
        leads = said.count is not None and self._take_count(said, said.count)
        if said.side:
            self._take_side(said.side)
        # A bar that is not training's, such as Keras's evaluate(), has its own loss and time.
        if leads or not (said.count and said.count.bar and said.count.rank > PLAIN_BAR):
            self._take_figures(said)
        if self._fractional_epochs:
            self._counters.span_epochs()
        self._summarised = said.summary or (self._summarised and self.position == before)
        if said.metrics:
            self._metrics = latest_metrics(self._metrics, said.metrics)

    def reading(self) -> Reading:
        leader = self._counters.leader
        within = bool(leader and leader.within_epoch)
        epoch = self._whole_epoch
        if leader and leader.count.bar and not within and epoch is not None:
            abreast = epoch >= 2 and abs(leader.count.done - epoch) <= 1
            if abreast:
                leader = None  # an unnamed bar over the epochs
        last_epoch = bool(self._total_epochs and (self._epoch or 0) >= self._total_epochs)
        total = self.users_total or (self._counters.total if leader else None)
        if leader and not within and total:
            finished = leader.count.done >= total and (
                leader.trained or leader.count.rank > PLAIN_BAR
            )
            finished &= last_epoch or self._total_epochs is None
        else:
            finished = last_epoch and (self._epoch_reported or bool(leader and leader.full))
        return Reading(
            step=leader.count.done if leader else None,
            total_steps=total,
            within_epoch=within,
            epoch=self._epoch,
            total_epochs=self._total_epochs,
            loss=self._loss,
            bad_losses=self._bad_losses,
            epoch_times=_per_epoch(self._epoch_times),
            finished=finished,
            metrics=self._metrics,
            side_work=self._side_work,
        )

    def _take_epoch(self, said: Statement) -> None:
        if said.epoch is None:
            return
        if not said.epoch_sure:
            earlier = self._epoch if self._epoch is not None else self._unsure_epoch
            self._unsure_epoch = said.epoch
            timed = said.epoch_seconds is not None
            if not timed and (earlier is None or said.epoch < earlier):
                return
            if not timed and self._epoch is None and said.epoch == earlier and not said.count:
                return
        if said.evaluation and self._epoch is not None and said.epoch < self._epoch:
            return  # an earlier epoch's model is being tested
        if said.epoch != self._epoch:
            self._epoch_reported = False
        self._epoch = said.epoch
        self._total_epochs = said.total_epochs or self._total_epochs
        self._fractional_epochs |= said.epoch != int(said.epoch)

    def _take_count(self, said: Statement, count: Count) -> bool:
        if said.evaluation and not self._counters.continues(count):
            self._take_side(count)
            return False
        leads = self._counters.take(count, self._whole_epoch, said.process, said.loss is not None)
        if not leads and count.sure:
            self._take_side(count)
        return leads

    def _take_figures(self, said: Statement) -> None:
        if said.loss is not None:
            self._loss, self._loss_rank = said.loss, said.loss_rank
            self._bad_losses = 0 if math.isfinite(said.loss) else self._bad_losses + 1
            self._loss_has_step = said.count is not None and not said.count.bar
            if said.count is None or not said.count.bar:
                self._counters.credit_loss()
        if said.count is None and (said.loss is not None or said.epoch_seconds):
            self._epoch_reported = True
        if said.epoch_seconds and self._epoch is not None:
            times = self._epoch_times
            # Ranks repeat an epoch, and a resumed run goes back a few.
            if times and times[-1][0] >= self._epoch:
                times = tuple(pair for pair in times if pair[0] < self._epoch)
            self._epoch_times = (*times[1 - MOST_EPOCH_TIMES :], (self._epoch, said.epoch_seconds))

    def _take_side(self, count: Count) -> None:
        if count.done != self._side_counts.get(count.source, 0):
            self._side_work += 1
            others = [pair for pair in self._side_counts.items() if pair[0] != count.source]
            self._side_counts = dict(
                [*others[1 - _MOST_SIDE_COUNTERS :], (count.source, count.done)]
            )


def _per_epoch(times: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    """Some loops print the time since their start, which grows in step with the epoch."""
    if len(times) < 3 or any(later[1] <= earlier[1] for earlier, later in pairwise(times)):
        return times
    (first_epoch, first_s), (last_epoch, last_s) = times[0], times[-1]
    if (last_s - first_s) / (last_epoch - first_epoch) < 0.6 * last_s / (last_epoch + 1):
        return times
    gaps = tuple(
        (epoch, round((seconds - earlier_s) / (epoch - earlier), 6))
        for (earlier, earlier_s), (epoch, seconds) in pairwise(times)
    )
    from_start = first_epoch <= 1
    return (times[0], *gaps) if from_start else gaps
