"""How far a run has come: its steps, epochs and checkpoints."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median

from bot.state.rhythm import Rhythm
from bot.state.speed import Speed
from collectors.events import CheckpointEvent, EpochEvent, ProgressEvent
from collectors.units import MINUTE

TRIAL_EPOCHS = 5
_FIRST_TRIAL_EPOCH = 2  # earlier ones include compiling
_KEPT_SAVES = 16
_KEPT_GAPS = 8
_ONE_SAVE_S = MINUTE  # files written this close together
_UNEVEN_GAPS = 1.75  # a turn that was passed over doubles a gap
_UNEVEN_EPOCHS = 0.1  # packing and sampling change an epoch's steps a little


@dataclass(slots=True)
class Save:
    path: str
    step: int | None
    size_bytes: int | None
    complete: bool
    at: float


@dataclass(slots=True)
class SaveTimes:
    """Whether saves come by the clock. Those made only on improving may stop in a healthy run."""

    last_at: float | None = None
    gaps: list[float] = field(default_factory=list)

    @property
    def regular(self) -> bool:
        return bool(self.gaps) and max(self.gaps) < _UNEVEN_GAPS * min(self.gaps) + _ONE_SAVE_S

    def note(self, save: Save) -> None:
        if any("best" in name for name in save.path.lower().split("/")[-2:]):
            return
        if self.last_at is None:
            self.last_at = save.at
        elif (gap_s := save.at - self.last_at) >= _ONE_SAVE_S:
            self.last_at, self.gaps = save.at, [*self.gaps[1 - _KEPT_GAPS :], gap_s]


@dataclass(slots=True)
class Training:
    step: int | None = None
    total_steps: int | None = None
    within_epoch: bool = False
    epoch: float | None = None
    loss: float | None = None
    bad_losses: int = 0  # reports in a row whose loss was NaN or infinite
    logs_progress: bool = False  # otherwise its checkpoints are its progress
    logs_steps: bool = False  # otherwise the step is its latest checkpoint's
    stepped_at: float | None = None  # None if the next step's timing cannot be trusted
    stepped_worked_s: float = 0.0  # the GPU work that it had done by then
    restarts: int = 0  # of the step count
    ended_epoch: float | None = None
    epoch_s: float | None = None
    trial_epochs: int = 0  # this run's own, from the second on
    trial_times: list[float] = field(default_factory=list)  # the last few of them
    steps: Speed = field(default_factory=Speed)
    epochs: Speed = field(default_factory=Speed)
    saves: list[Save] = field(default_factory=list)  # oldest first
    save_times: SaveTimes = field(default_factory=SaveTimes)

    @property
    def steps_restart(self) -> bool:
        """Once may be a resume, or a better log having been found."""
        return self.within_epoch or self.restarts > 1

    @property
    def last_save(self) -> Save | None:
        """The latest complete checkpoint."""
        return next((save for save in reversed(self.saves) if save.complete), None)

    @property
    def unfinished_save(self) -> Save | None:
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
        rate, left = self.steps.recent, self.steps_left
        return left / rate if rate and left is not None else None

    def save_gap_s(self, started: float) -> float | None:
        """How long it usually goes between saves."""
        times = [started, *(save.at for save in self.saves if save.complete and save.at > started)]
        gaps = [later - earlier for earlier, later in pairwise(times)]
        # The first gap includes start-up, or saves that are no longer remembered.
        return median(gaps[1:] or gaps) if gaps else None

    def steps_since(self, save: Save | None) -> int | None:
        """The steps that stopping now would lose, if the two counts can be compared."""
        if self.step is None or self.steps_restart or not self.logs_steps:
            return None
        if save is None:
            return self.step
        return None if save.step is None else max(0, self.step - save.step)

    def note_progress(self, event: ProgressEvent, rhythm: Rhythm, block_s: float) -> None:
        new_epoch = event.epoch is not None and event.epoch != self.epoch
        if event.step is not None:
            # A loss can arrive late, from a buffer, so with a step to go by it is no progress.
            moved = event.step != self.step or (new_epoch and event.within_epoch)
            moved &= event.step > 0 or self.logs_steps  # a bar shows 0 before the first step
            if moved:
                self._time_steps(event, rhythm, block_s, new_epoch=new_epoch)
            self.step, self.within_epoch = event.step, event.within_epoch
            self.logs_steps |= moved
        else:
            moved = new_epoch or (event.loss is not None and not _same(event.loss, self.loss))
        self.total_steps = event.total_steps or self.total_steps
        self.epoch = self.epoch if event.epoch is None else event.epoch
        self.loss = self.loss if event.loss is None else event.loss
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
        self, event: ProgressEvent, rhythm: Rhythm, block_s: float, *, new_epoch: bool
    ) -> None:
        since, self.stepped_at = self.stepped_at, event.time
        worked_s, self.stepped_worked_s = rhythm.worked_s - self.stepped_worked_s, rhythm.worked_s
        if event.step is None or self.step is None or not self.logs_steps:
            return
        restarted = event.step < self.step or (new_epoch and event.within_epoch)
        if (restarted or self.reached_total) and self._is_new_stage(event):
            self._begin_stage()
        if restarted:
            self.restarts += 1
            rhythm.note_landmark()
        elif since is not None and not event.historic:
            seconds = event.time - since - rhythm.aside_s
            # What is left of a short gap after a save or an evaluation is mostly polling error.
            if seconds > (block_s if rhythm.aside_s else 0):
                self.steps.add(event.step - self.step, seconds, block_s, worked_s)

    def _is_new_stage(self, event: ProgressEvent) -> bool:
        if _counts_anew(event.epoch, self.epoch) and not event.historic:
            return True
        if not (event.total_steps and self.total_steps):
            return False
        leeway = _UNEVEN_EPOCHS * (self.steps_restart or event.within_epoch)
        return abs(event.total_steps - self.total_steps) > leeway * self.total_steps

    def _begin_stage(self) -> None:
        """Another stage does other work, so the last one's speed says nothing of it."""
        self.steps, self.epochs = Speed(), Speed()

    def note_epoch(self, event: EpochEvent, rhythm: Rhythm, block_s: float) -> None:
        if event.epoch == self.ended_epoch:
            return
        self._note_trial(event)
        if new_stage := _counts_anew(event.epoch, self.ended_epoch) and not event.historic:
            self._begin_stage()
        first, self.ended_epoch = new_stage or self.ended_epoch is None, event.epoch
        self.epoch = max(event.epoch, self.epoch or 0)
        self.logs_progress = True
        if self.steps_restart:
            self.stepped_at = None
        if event.seconds and event.seconds > 0:
            self.epoch_s, self.epochs.warm = event.seconds, True
            if not first and not event.historic:  # the first one includes compiling
                self.epochs.add(1, event.seconds, block_s)
        if event.historic:
            rhythm.has_progressed = True
        else:
            rhythm.note_progress()
            rhythm.note_landmark()

    def _note_trial(self, event: EpochEvent) -> None:
        if self.ended_epoch is not None and event.epoch < self.ended_epoch:
            self.trial_epochs, self.trial_times = (
                0,
                [],
            )  # a new life, or a collector repeating itself
        if (
            event.seconds
            and event.epoch >= _FIRST_TRIAL_EPOCH
            and (event.own or not event.historic)
        ):
            self.trial_epochs += 1
            self.trial_times = [*self.trial_times[1 - TRIAL_EPOCHS :], event.seconds]

    def note_checkpoint(self, event: CheckpointEvent, rhythm: Rhythm, block_s: float) -> None:
        at = event.time - (event.age_s or 0)
        save = Save(event.path, event.step, event.size_bytes, event.complete, at)
        known = next((each for each in self.saves if each.path == save.path), None)
        # `last.ckpt` is written again at the same size, and only its age tells.
        rewritten = known and event.age_s is not None and at - known.at > 1
        if known and not rewritten and replace(save, at=known.at) == known:
            return
        self.saves = [*(each for each in self.saves if each is not known), save][-_KEPT_SAVES:]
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
            rhythm.saving = False
            rhythm.note_landmark()

    def _step_from_checkpoint(self, save: Save, block_s: float, *, timed: bool) -> None:
        """Old checkpoints may be an earlier run's, so they are not `timed`."""
        since, self.stepped_at = (self.stepped_at, save.at) if timed else (None, None)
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


def _counts_anew(epoch: float | None, before: float | None) -> bool:
    """Back at the first epoch, counted from 0 or 1. A resume goes back less far."""
    return epoch is not None and before is not None and epoch <= min(1, before - 1)


def _same(loss: float, other: float | None) -> bool:
    return loss == other or (other is not None and math.isnan(loss) and math.isnan(other))
