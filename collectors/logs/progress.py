"""Combines the statements of successive lines into how far training has come."""

import math
from itertools import pairwise

from collectors.common.copying import copy_with
from collectors.logs import labels
from collectors.logs.counters import Counters
from collectors.logs.figures import PLAIN_BAR_PRIORITY, Count, Statement
from collectors.logs.losses import Losses
from collectors.logs.reading import MAX_EPOCH_TIMES, Reading, latest_metrics
from collectors.logs.unlabelled import Unlabelled

_MAX_SIDE_COUNTERS = 16
_EMPTY_READING = Reading()  # copying it is faster than making a new one


class Progress:
    """The current step, epoch, loss and metrics of one log.

    Attributes are replaced and never changed in place, which makes `copy` cheap.
    """

    def __init__(self) -> None:
        # The previous line was a heading such as `Test Error:`.
        self.under_evaluation_heading = False
        self.users_total: int | None = None  # the total steps, from a user's pattern
        self._counters = Counters()
        self._epoch: float | None = None
        self._unsure_epoch: float | None = None  # the last epoch that may have been a setting
        self._total_epochs: int | None = None
        self._fractional_epochs = False  # an epoch such as 0.15 has been seen
        self._epoch_ended = False  # the current epoch's closing line has been seen
        self._epoch_times: tuple[tuple[float, float], ...] = ()
        self._stepped_in_epoch = False  # the step was last shown in the current epoch
        self._step_had_epoch = False  # the step's last line also named the epoch
        self._unlabelled = Unlabelled()
        self._announced_total: int | None = None
        self._losses = Losses()
        self._loss_rank = 0
        self._loss_kind = ""
        self._loss_is_current = False  # the step and the epoch have not moved since the last loss
        # The last loss was printed with a step, or was on a bar and an evaluation has followed.
        self._loss_has_step = False
        self._loss_on_bar = False
        self._after_summary = False  # no progress has followed the trainer's final summary
        self._metrics: dict[str, float] = {}
        self._side_counts: dict[str, int] = {}
        self._side_work = 0

    def copy(self) -> "Progress":
        clone = copy_with(self)
        clone._counters, clone._unlabelled = copy_with(self._counters), copy_with(self._unlabelled)
        return clone

    @property
    def position(self) -> tuple[int | None, float | None, str]:
        """A value that changes when training advances."""
        if leader := self._counters.leader:
            # Fractional epochs are left out: buffered lines deliver them long after their step.
            return leader.count.done, self._whole_epoch, ""
        return None, self._epoch, repr(self._losses.printed)

    @property
    def begun(self) -> bool:
        """Whether the log has shown a step, an epoch or a loss."""
        has_loss = self._losses.printed is not None
        return bool(self._counters.leader) or self._epoch is not None or has_loss

    @property
    def led_by_bar(self) -> bool:
        """Whether the training step comes from a progress bar."""
        return bool((leader := self._counters.leader) and leader.count.bar)

    @property
    def bar_is_unfinished(self) -> bool:
        """Whether the step comes from a bar over the whole run that has not reached its total."""
        leader = self._counters.leader
        return bool(leader and leader.count.bar and not leader.within_epoch and not leader.full)

    @property
    def may_be_at_end(self) -> bool:
        """Whether nothing shows that more training is due.

        A run that counts from 0, or prints at intervals, ends one report short of its total.
        """
        leader = self._counters.leader
        if self._total_epochs and (self._epoch or 0) + 1 < self._total_epochs:
            return False
        if leader and not leader.within_epoch and (self._epoch is None or not leader.full):
            total = self.users_total or self._counters.total or self._announced_total or 0
            return leader.trained and total - leader.count.done <= leader.stride
        return self._epoch_ended or bool(leader and leader.nearly_full and self._stepped_in_epoch)

    @property
    def _whole_epoch(self) -> float | None:
        return None if self._fractional_epochs else self._epoch

    def take(self, said: Statement) -> None:
        """Update the progress from one line's statement, which may be modified."""
        if said.count and self._is_other_work(said, said.count):
            said = Statement(side=said.count, metrics=said.metrics)
        self._unlabelled.interpret(said, self._counters, has_epochs=self._epoch is not None)
        if said.total_steps and said.total_steps != self._announced_total:
            # A total that changes during training may only be the number of steps so far.
            leader = self._counters.leader
            self._announced_total = None if leader and not leader.count.bar else said.total_steps
        if said.loss is not None and self._is_another_loss(said, said.loss):
            said.loss = None
        # After an evaluation's bar may come training's summary, unless that has been printed.
        heading = not said.side or (said.side.bar and self._loss_is_current)
        heading &= said.evaluation_loss is None and not said.metrics
        self.under_evaluation_heading = said.evaluation and heading
        before = self.position if self._after_summary else None
        self._take_epoch(said)
        leads = said.count is not None and self._take_count(said, said.count)
        if leads:
            self._stepped_in_epoch, self._step_had_epoch = True, said.epoch is not None
            self._loss_is_current = False
        if said.side:
            self._take_side(said.side)
        # Ignore the loss and time on a bar that is not training's, such as Keras's evaluate().
        if leads or not (said.count and said.count.bar and said.count.rank > PLAIN_BAR_PRIORITY):
            self._take_loss_and_time(said)
        if said.evaluation_loss is not None:
            self._losses = self._losses.with_evaluation(said.evaluation_loss)
            self._loss_has_step |= self._loss_on_bar
        if said.has_result and said.count is None:
            self._epoch_ended |= self._result_ends_epoch(said)
        if self._fractional_epochs:
            self._counters.span_epochs()
        self._after_summary = said.summary or (self._after_summary and self.position == before)
        if said.metrics:
            self._metrics = latest_metrics(self._metrics, said.metrics)

    def reading(self) -> Reading:
        """Return the progress as a reading. `LogReader` adds errors and the trainer."""
        leader = self._counters.leader
        within = bool(leader and leader.within_epoch)
        epoch = self._whole_epoch
        if leader and leader.count.bar and not within and epoch is not None:
            matches_epoch = epoch >= 2 and abs(leader.count.done - epoch) <= 1
            if matches_epoch:
                leader = None  # the bar is an untitled one over the epochs, so there is no step
        last_epoch = bool(self._total_epochs and (self._epoch or 0) >= self._total_epochs)
        total = self.users_total or (self._counters.total if leader else None)
        if leader and not within and leader.count.done <= (self._announced_total or 0):
            total = total or self._announced_total
        if leader and not within and total:
            # A full plain bar that never had a loss may have been preparing data.
            finished = leader.count.done >= total and (
                leader.trained or leader.count.rank > PLAIN_BAR_PRIORITY
            )
            finished &= last_epoch or self._total_epochs is None
        else:
            full = bool(leader and leader.full and self._stepped_in_epoch)
            finished = last_epoch and (self._epoch_ended or full)
        return copy_with(
            _EMPTY_READING,
            step=leader.count.done if leader else None,
            total_steps=total,
            within_epoch=within,
            epoch=self._epoch,
            total_epochs=self._total_epochs,
            loss=self._losses.value,
            bad_losses=self._losses.bad,
            loss_printed_as_zero=self._losses.printed_as_zero,
            epoch_times=_per_epoch(self._epoch_times),
            finished=finished,
            metrics=self._metrics,
            side_work=self._side_work,
        )

    def _is_another_loss(self, said: Statement, loss: float) -> bool:
        """Return whether the statement's loss is probably not the training loss."""
        unplaced = said.count is None and said.epoch is None
        bare = unplaced and not said.says_training
        has_loss = self._losses.printed is not None
        # The line repeats an epoch whose training loss is known.
        again = self._loss_is_current and said.count is None and said.epoch == self._epoch
        evaluated = self.under_evaluation_heading and said.evaluation_loss is None
        other_kind = said.loss_kind not in ("", self._loss_kind)
        return (
            # `Avg loss: 2.155` on the line after `Test Error:`
            (evaluated and (bare or (again and not said.says_training)))
            # `loss 6.1` alone, in a log whose training losses come with a step
            or (bare and self._loss_has_step and math.isfinite(loss))
            # `Final results: loss 0.49`, in a log that has had a training loss
            or (bare and said.final_loss and has_loss)
            # `KL loss: 0.1` alone, after this step's loss under another name
            or (bare and self._loss_is_current and other_kind and math.isfinite(loss))
            # a loss with no step or epoch, after the trainer's final summary
            or (unplaced and self._after_summary)
            # a component such as `value_loss`, alone or in a log that has a better loss
            or (said.loss_rank == labels.PART_LOSS and (bare or self._loss_rank > said.loss_rank))
        )

    def _result_ends_epoch(self, said: Statement) -> bool:
        """Return whether a line with a result and no step shows that the epoch has run."""
        if (leader := self._counters.leader) is None:
            return said.epoch is not None
        # Steps are printed at intervals, so an epoch's last line may be short of its total.
        return leader.within_epoch and self._stepped_in_epoch and leader.at_last_report

    def _is_other_work(self, statement: Statement, count: Count) -> bool:
        """Return whether a count that looks like the training step is not."""
        lacks_epoch = self._step_had_epoch and not statement.says_training
        if statement.epoch is None and self._counters.is_stray(count, lacks_epoch=lacks_epoch):
            return True
        epoch = self._whole_epoch if statement.epoch is None else statement.epoch
        return not statement.says_training and self._counters.is_second_pass(count, epoch)

    def _take_epoch(self, statement: Statement) -> None:
        if statement.epoch is None:
            return
        # A lone `epoch=10` may be a setting. It is accepted if it comes with a duration or exceeds
        # the last such value. A repeat of that value is accepted only beside a count. Once an epoch
        # is known, any value from that epoch up is accepted.
        if not statement.epoch_sure:
            earlier = self._epoch if self._epoch is not None else self._unsure_epoch
            self._unsure_epoch = statement.epoch
            timed = statement.epoch_seconds is not None
            if not timed and (earlier is None or statement.epoch < earlier):
                return
            if (
                not timed
                and self._epoch is None
                and statement.epoch == earlier
                and not statement.count
            ):
                return
        if statement.evaluation and self._epoch is not None and statement.epoch < self._epoch:
            return  # an earlier epoch's model is being tested
        if statement.epoch != self._epoch:
            # A line with a result follows its epoch's steps, and a heading comes before them.
            self._epoch_ended, self._stepped_in_epoch = False, statement.has_result
            self._loss_is_current = False
            self._counters.note_epoch()
        self._epoch = statement.epoch
        self._total_epochs = statement.total_epochs or self._total_epochs
        self._fractional_epochs |= statement.epoch != int(statement.epoch)

    def _take_count(self, statement: Statement, count: Count) -> bool:
        """Record a count, and return whether it is the training step."""
        if statement.evaluation and not self._counters.continues(count):
            self._take_side(count)
            return False
        leads = self._counters.take(
            count, self._whole_epoch, statement.process, statement.loss is not None
        )
        if not leads and count.sure:
            self._take_side(count)
        return leads

    def _take_loss_and_time(self, statement: Statement) -> None:
        if statement.loss is not None:
            self._losses = self._losses.with_loss(
                statement.loss, nan_gradient=statement.nan_gradient
            )
            self._loss_rank, self._loss_kind = statement.loss_rank, statement.loss_kind
            self._loss_is_current = True
            self._loss_on_bar = statement.count is not None and statement.count.bar
            self._loss_has_step = statement.count is not None and not self._loss_on_bar
            if not self._loss_on_bar:
                self._counters.credit_loss()
        if statement.count is None and (statement.loss is not None or statement.epoch_seconds):
            # A loss or a duration with no step closes the epoch: `Epoch 5/60 | Loss: 0.45`.
            self._epoch_ended = True
        if statement.epoch_seconds and self._epoch is not None and self._times_the_epoch(statement):
            times = self._epoch_times
            # Several ranks report the same epoch, and a resumed run goes back a few epochs.
            if times and times[-1][0] >= self._epoch:
                times = tuple(pair for pair in times if pair[0] < self._epoch)
            self._epoch_times = (
                *times[1 - MAX_EPOCH_TIMES :],
                (self._epoch, statement.epoch_seconds),
            )

    def _times_the_epoch(self, statement: Statement) -> bool:
        """Return whether the statement's time is the duration of the current epoch."""
        if statement.evaluation and self._epoch_times and self._epoch_times[-1][0] == self._epoch:
            return False  # the epoch has its time already, so this one is the evaluation's
        # In the middle of an epoch, it is the time so far or the time left.
        count, leader = statement.count, self._counters.leader
        return not (
            count and count.total and leader and leader.within_epoch and not leader.at_last_report
        )

    def _take_side(self, count: Count) -> None:
        """Count one unit of side work if this counter has moved. A bar's redraw is no move."""
        if count.done != self._side_counts.get(count.source, 0):
            self._side_work += 1
            others = [pair for pair in self._side_counts.items() if pair[0] != count.source]
            self._side_counts = dict(
                [*others[1 - _MAX_SIDE_COUNTERS :], (count.source, count.done)]
            )


def _per_epoch(times: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    """Return each epoch's own duration, even if the log prints the time since the start.

    `elapsed 30s`, `elapsed 61s`, `elapsed 91s` become 30, 31 and 30 seconds.
    """
    if len(times) < 3 or any(later[1] <= earlier[1] for earlier, later in pairwise(times)):
        return times
    (first_epoch, first_s), (last_epoch, last_s) = times[0], times[-1]
    # A cumulative time rises by about a mean epoch each epoch. A much smaller rise means that the
    # epochs are only getting slower.
    if (last_s - first_s) / (last_epoch - first_epoch) < 0.6 * last_s / (last_epoch + 1):
        return times
    durations = tuple(
        (epoch, round((seconds - earlier_s) / (epoch - earlier), 6))
        for (earlier, earlier_s), (epoch, seconds) in pairwise(times)
    )
    from_start = first_epoch <= 1
    return (times[0], *durations) if from_start else durations
