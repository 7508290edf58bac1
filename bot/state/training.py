"""Tracks a run's progress: its steps, epochs, loss and checkpoints."""

import math
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median

from bot.state.activity import ActivityStats
from bot.state.speed import Speed
from collectors.common.units import MINUTE
from collectors.events import CheckpointEvent, EpochEvent, ProgressEvent

TRIAL_EPOCHS = 5  # the number of epoch times that the speed gate judges
_FIRST_TRIAL_EPOCH = 2  # earlier epochs include compiling
_KEPT_SAVES = 16
_KEPT_GAPS = 8
_ONE_SAVE_S = MINUTE  # files written this close together belong to one save
_UNEVEN_GAPS = 1.75  # under 2, because one skipped save doubles a gap
_UNEVEN_EPOCHS = 0.1  # packing and sampling change an epoch's steps a little


@dataclass(slots=True)
class Save:
    """A checkpoint that a run has written, or is writing."""

    path: str
    step: int | None
    size_bytes: int | None
    complete: bool
    at: float  # when it was last written, in Unix seconds
    earlier_at: float | None = None  # when the save that it has overwritten was written

    @property
    def series(self) -> str:
        """Its path with the numbers masked, which a run's successive saves share."""
        return re.sub(r"\d+(\.\d+)?", "#", self.path)


@dataclass(slots=True)
class SaveTimes:
    """The recent gaps between a run's saves, which show whether the run saves on a schedule.

    A run that saves only when a metric improves may stop saving while it is healthy.
    """

    last_at: float | None = None
    gaps: list[float] = field(default_factory=list)

    @property
    def regular(self) -> bool:
        """Whether the gaps are even enough to be a schedule."""
        return bool(self.gaps) and max(self.gaps) < _UNEVEN_GAPS * min(self.gaps) + _ONE_SAVE_S

    def note(self, save: Save) -> None:
        """Record a complete save, unless its name marks it as a "best" checkpoint."""
        if any("best" in name for name in save.path.lower().split("/")[-2:]):
            return
        if self.last_at is None:
            self.last_at = save.at
        elif (gap_s := save.at - self.last_at) >= _ONE_SAVE_S:
            self.last_at, self.gaps = save.at, [*self.gaps[1 - _KEPT_GAPS :], gap_s]


@dataclass(slots=True)
class Training:
    """A run's progress, speed and checkpoints."""

    step: int | None = None
    total_steps: int | None = None
    within_epoch: bool = False  # the step count and its total are per epoch
    epoch: float | None = None
    loss: float | None = None
    bad_losses: int = 0  # reports in a row whose loss was NaN or infinite
    logs_progress: bool = False  # if false, checkpoints count as the run's progress
    logs_steps: bool = False  # if false, `step` comes from the latest checkpoint
    stepped_at: float | None = None  # when the step last changed; None if that cannot be trusted
    stepped_worked_s: float = 0.0  # the run's total GPU work at that time
    restarts: int = 0  # how many times the step count has started again
    ended_epoch: float | None = None  # the last epoch reported as ended
    epoch_s: float | None = None  # the duration of the last timed epoch
    trial_epochs: int = 0  # for the speed gate: this run's own timed epochs, from the second on
    trial_times: list[float] = field(default_factory=list)  # the last few of their durations
    steps: Speed = field(default_factory=Speed)
    epochs: Speed = field(default_factory=Speed)
    saves: list[Save] = field(default_factory=list)  # oldest first
    save_times: SaveTimes = field(default_factory=SaveTimes)
    loss_printed_as_zero: bool = False  # `loss` is NaN, although the log gives it as 0

    @property
    def steps_restart(self) -> bool:
        """Whether the step count restarts regularly, as it does when it counts within epochs.

        One restart is not enough: it may be a resume, or the collector finding a better log.
        """
        return self.within_epoch or self.restarts > 1

    @property
    def last_save(self) -> Save | None:
        """The latest complete checkpoint."""
        for save in reversed(self.saves):
            if save.complete:
                return save
        return None

    @property
    def unfinished_save(self) -> Save | None:
        """The latest checkpoint, if it is incomplete."""
        return self.saves[-1] if self.saves and not self.saves[-1].complete else None

    @property
    def steps_left(self) -> int | None:
        if self.step is None or not self.total_steps or self.within_epoch:
            return None
        return max(0, self.total_steps - self.step)

    @property
    def reached_total(self) -> bool:
        return self.steps_left == 0

    @property
    def eta_s(self) -> float | None:
        """The estimated seconds until the last step."""
        rate, left = self.steps.recent, self.steps_left
        return left / rate if rate and left is not None else None

    @property
    def main_saves(self) -> list[Save]:
        """The saves that are not much smaller than the largest, as dumps and exports are."""
        largest = max((save.size_bytes or 0 for save in self.saves), default=0)
        return [save for save in self.saves if 2 * (save.size_bytes or largest) >= largest]

    def save_gap_s(self, started: float) -> float | None:
        """Return the median time between the regular saves made since `started`."""
        by_series: dict[str, list[float]] = {}
        for save in self.main_saves:
            written = [save.earlier_at, save.at] if save.complete else [save.earlier_at]
            by_series.setdefault(save.series, []).extend(
                at for at in written if at and at > started
            )
        longest: list[float] = max(by_series.values(), key=len, default=[])
        times = [started, *sorted(longest)]
        gaps = [later - earlier for earlier, later in pairwise(times)]
        # The first gap includes start-up, or saves no longer kept, so is only a last resort.
        return median(gaps[1:] or gaps) if gaps else None

    def steps_since(self, save: Save | None) -> int | None:
        """Return the steps made since `save` (all for `None`), if the counts are comparable."""
        if self.step is None or self.steps_restart or not self.logs_steps:
            return None
        if save is None:
            return self.step
        return None if save.step is None else max(0, self.step - save.step)

    def note_progress(self, event: ProgressEvent, rhythm: ActivityStats, block_s: float) -> None:
        """Apply a progress report, and update `rhythm` if the run has really advanced."""
        new_epoch = event.epoch is not None and event.epoch != self.epoch
        if event.step is not None:
            # A loss can arrive late from a buffer, so when there is a step, only the step counts.
            moved = event.step != self.step or (new_epoch and event.within_epoch)
            moved &= event.step > 0 or self.logs_steps  # progress bars show 0 before step 1
            if moved:
                self._time_steps(event, rhythm, block_s, new_epoch=new_epoch)
            self.step, self.within_epoch = event.step, event.within_epoch
            self.logs_steps |= moved
        else:
            moved = new_epoch or (event.loss is not None and not _same_loss(event.loss, self.loss))
        self.total_steps = event.total_steps or self.total_steps
        if event.epoch is not None:
            self.epoch = event.epoch
        if event.loss is not None:
            self.loss, self.loss_printed_as_zero = event.loss, event.loss_printed_as_zero
        self.logs_progress |= moved
        if event.historic:
            self.stepped_at = None
            rhythm.has_progressed |= moved
            return
        if event.loss is not None:
            in_a_row = event.bad_losses or self.bad_losses + 1
            self.bad_losses = 0 if math.isfinite(event.loss) else in_a_row
        if moved:
            rhythm.note_progress()

    def _time_steps(
        self, event: ProgressEvent, rhythm: ActivityStats, block_s: float, *, new_epoch: bool
    ) -> None:
        """Add the steps since the last report to the speed, or record that the count restarted."""
        since = self.stepped_at
        worked_s = rhythm.worked_s - self.stepped_worked_s
        self.stepped_at, self.stepped_worked_s = event.time, rhythm.worked_s
        if event.step is None or self.step is None or not self.logs_steps:
            return
        restarted = event.step < self.step or (new_epoch and event.within_epoch)
        if (restarted or self.reached_total) and self._is_new_stage(event):
            self._begin_stage()
        if restarted:
            self.restarts += 1
            rhythm.note_boundary()
        elif since is not None and not event.historic:
            seconds = event.time - since - rhythm.aside_s
            # Once a save or an evaluation is subtracted, a short remainder is mostly polling error.
            if seconds > (block_s if rhythm.aside_s else 0):
                self.steps.add(event.step - self.step, seconds, block_s, worked_s)

    def _is_new_stage(self, event: ProgressEvent) -> bool:
        """Return whether a new stage of training has begun: a new first epoch, or a new total."""
        if _epochs_restarted(event.epoch, self.epoch) and not event.historic:
            return True
        if not (event.total_steps and self.total_steps):
            return False
        tolerance = _UNEVEN_EPOCHS if self.steps_restart or event.within_epoch else 0.0
        return abs(event.total_steps - self.total_steps) > tolerance * self.total_steps

    def _begin_stage(self) -> None:
        """Forget the speeds, because a new stage does different work."""
        self.steps, self.epochs = Speed(), Speed()

    def note_epoch(self, event: EpochEvent, rhythm: ActivityStats, block_s: float) -> None:
        """Apply the end of an epoch, which counts as progress and as a boundary."""
        if event.epoch == self.ended_epoch:
            return
        self._note_trial(event)
        new_stage = _epochs_restarted(event.epoch, self.ended_epoch) and not event.historic
        if new_stage:
            self._begin_stage()
        first = new_stage or self.ended_epoch is None
        self.ended_epoch = event.epoch
        self.epoch = max(event.epoch, self.epoch or 0)
        self.logs_progress = True
        if self.steps_restart:
            self.stepped_at = None
        if event.seconds and event.seconds > 0:
            self.epoch_s, self.epochs.warm = event.seconds, True
            if not first and not event.historic:  # the first epoch includes compiling
                self.epochs.add(1, event.seconds, block_s)
        if event.historic:
            rhythm.has_progressed = True
        else:
            rhythm.note_progress()
            rhythm.note_boundary()

    def _note_trial(self, event: EpochEvent) -> None:
        """Record an epoch's duration for the speed gate, if the epoch is certainly this run's."""
        if self.ended_epoch is not None and event.epoch < self.ended_epoch:
            # The run has restarted, or its collector is sending the epochs again.
            self.trial_epochs, self.trial_times = 0, []
        if (
            event.seconds
            and event.epoch >= _FIRST_TRIAL_EPOCH
            and (event.own or not event.historic)
        ):
            self.trial_epochs += 1
            self.trial_times = [*self.trial_times[1 - TRIAL_EPOCHS :], event.seconds]

    def note_checkpoint(
        self, event: CheckpointEvent, rhythm: ActivityStats, block_s: float
    ) -> None:
        """Apply a checkpoint event. A complete save is progress if the run logs none."""
        at = event.time - (event.age_s or 0)
        save = Save(event.path, event.step, event.size_bytes, event.complete, at)
        known = next((old for old in self.saves if old.path == save.path), None)
        # `last.ckpt` is rewritten at the same size, so only its age shows that it is a new save.
        rewritten = known and event.age_s is not None and at - known.at > 1
        if known:
            save.earlier_at = known.at if known.complete and rewritten else known.earlier_at
        if known and not rewritten and replace(save, at=known.at) == known:
            return
        self.saves = [*(old for old in self.saves if old is not known), save][-_KEPT_SAVES:]
        self.total_steps = self.total_steps or event.total_steps
        if save.complete and not self.logs_steps:
            self._step_from_checkpoint(save, block_s, timed=not event.historic)
        if event.historic:
            return
        if save.complete and not self.logs_progress:
            rhythm.note_progress()
        else:
            rhythm.note_saving()
        if save.complete:
            self.save_times.note(save)
            rhythm.note_saved()

    def _step_from_checkpoint(self, save: Save, block_s: float, *, timed: bool) -> None:
        """Take the step, and if `timed` the speed, from a checkpoint.

        Checkpoints that already existed may be an earlier run's, so they are not `timed`.
        """
        since = self.stepped_at if timed else None
        self.stepped_at = save.at if timed else None
        if save.step is None:
            return
        if (
            since is not None
            and self.step is not None
            and save.step > self.step
            and save.at > since
        ):
            self.steps.warm = True
            self.steps.add(save.step - self.step, save.at - since, block_s)
        self.step = save.step


def _epochs_restarted(epoch: float | None, before: float | None) -> bool:
    """Return whether the count is back at the first epoch, 0 or 1. A resume goes back less far."""
    return epoch is not None and before is not None and epoch <= min(1, before - 1)


def _same_loss(loss: float, other: float | None) -> bool:
    return loss == other or (other is not None and math.isnan(loss) and math.isnan(other))
