"""Judges whether a new attempt has resumed, from its logs and its saves. It does no I/O.

A verdict of "from_start" kills the run, so it needs proof of real training near the start. Steps
alone are none: many trainers count through the batches that they skip.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from collectors.restart.attempt_log import Point
from collectors.restart.records import Progress

# Skipping batches is at least this many times as fast as training on them.
_REPLAY_SPEEDUP = 4.0
_SAME_PACE = 0.7  # the least share of the old time for a step at which it counts as training
_MIN_TIMED_S = 0.15
_MIN_PACED_S = 1.0
_NEAR = 0.9  # a trainer may repeat the last tenth of the steps before its checkpoint
_START = 0.05  # a first report within this share of the checkpoint's steps is at the start
_POINTS_IN_DOUBT = 3


@dataclass(frozen=True)
class Finding:
    """What some evidence shows."""

    verdict: Literal["resumed", "from_start", "unclear", "exited"]
    step: int | None = None
    note: str | None = None  # a sentence for the run's thread
    midway: bool = False  # for "unclear": it has resumed from somewhere, so it must not be killed


@dataclass(frozen=True)
class Expectation:
    """Where an attempt that has resumed would be."""

    step: int | None  # the checkpoint's
    epoch: int | None  # the checkpoint's
    old: Progress
    started_at: float
    replays_nothing: bool = False
    saved_again: bool = False  # it has made a new save of the checkpoint's own step

    @property
    def least_step(self) -> float:
        """A step, as the log counts them, that the checkpoint is taken to have reached.

        A checkpoint may count samples or tokens, or record no step. Regular saves leave less than
        half of the steps unsaved.
        """
        if self.step is not None and (self.old.step is None or self.step <= self.old.step):
            return self.step
        return (self.old.step or 0) / 2

    @property
    def most_steps(self) -> int:
        """A step that the checkpoint is not beyond."""
        return (self.old.step or 0) if self.step is None else self.step

    def is_too_soon_for(self, steps: float, now: float) -> bool:
        """Whether a fresh start cannot have trained for this many steps yet."""
        step_s = self.old.step_s
        return step_s is not None and now - self.started_at < steps * step_s / 2


def judge_log(points: Sequence[Point], expected: Expectation, now: float) -> Finding | None:
    """Return what one log shows, or None while that is too little."""
    old = expected.old
    if old.step is not None and not old.within_epoch:
        return _by_steps(points, expected, now)
    epochs = [old.epoch or 0, *(point.epoch or 0 for point in points)]
    if old.epoch is not None and any(epoch % 1 for epoch in epochs):
        return _by_fractions(points, old.epoch)
    if old.epoch is not None or any(point.within_epoch for point in points):
        return _by_epochs(points, expected, now)
    return _by_steps(points, expected, now) or _by_epochs(
        [point for point in points if point.step is None], expected, now
    )


def _by_steps(points: Sequence[Point], expected: Expectation, now: float) -> Finding | None:
    old, saved = expected.old, expected.step
    moved = [point for point in points if point.step]  # a bar shows 0 first, even on a resume
    if saved and old.total_steps:
        # `tqdm(range(start, total))` counts only the steps that are left.
        left = old.total_steps - saved
        counting = [p for p in moved if p.total_steps and abs(p.total_steps - left) <= 1]
        if counting and counting[-1].total_steps != old.total_steps and _trains(counting):
            return Finding("resumed", saved + (counting[-1].step or 0))
    training = [point for point in moved if _is_training_count(point, expected)]
    steps = list(dict.fromkeys(point.step or 0 for point in training))
    if not steps:
        others = [point for point in moved if point.loss is not None]
        return Finding("unclear", others[-1].step) if len(others) >= _POINTS_IN_DOUBT else None
    first, latest = steps[0], training[-1].step or 0
    # A fresh start that reports less often than it saves has saved that step again by now.
    if saved is not None and 0 < first - saved <= (2 if expected.saved_again else saved + 1):
        return Finding("resumed", latest)
    if len(steps) < 2:
        return None
    if not _is_start(first, steps[1], expected):
        return _after_midway(first, latest, expected)
    if first > expected.least_step:
        # It reports less often than it saves, so its first report would be here either way.
        return Finding("unclear", latest)
    if expected.replays_nothing:
        return Finding("from_start", latest)
    if latest > expected.most_steps:
        return _after_passing(training, expected)
    return _before_passing(training, expected, now)


def _is_start(first: int, second: int, expected: Expectation) -> bool:
    """Whether these can be the first two reports of a fresh start."""
    return first <= max(2, 2 * (second - first), _START * expected.least_step)


def _is_training_count(point: Point, expected: Expectation) -> bool:
    """Whether the point is of training's own counter, and not of a bar that loads the data."""
    if total := expected.old.total_steps:
        return point.total_steps == total or (point.total_steps is None and point.loss is not None)
    return point.loss is not None or (point.total_steps is None and expected.old.step is not None)


def _trains(points: Sequence[Point]) -> bool:
    return len(points) >= _POINTS_IN_DOUBT or any(point.loss is not None for point in points)


def _after_midway(first: int, latest: int, expected: Expectation) -> Finding | None:
    """Judge an attempt whose first step of training is too late to be a fresh start's."""
    if first >= _NEAR * expected.least_step:
        return Finding("resumed", latest) if latest > expected.least_step else None
    note = f"Its first step was {first}, so it may have resumed from an older checkpoint."
    return Finding("unclear", latest, note, midway=True)


def _after_passing(training: Sequence[Point], expected: Expectation) -> Finding | None:
    """Judge an attempt that has counted from the start to beyond the checkpoint."""
    limit, latest = expected.most_steps, training[-1]
    low = [point for point in training if (point.step or 0) <= limit]
    losses_at = [point.step or 0 for point in training if point.loss is not None]
    if expected.old.loss is not None and not losses_at:
        return None
    # The first loss shows where the skipping ended, unless a buffer has held it back.
    has_skipped = bool(losses_at) and _NEAR * expected.least_step <= losses_at[0] <= 2 * limit
    has_raced = (_speedup(low, expected.old.step_s) or 0) >= _REPLAY_SPEEDUP
    if (has_skipped and losses_at[0] > (training[1].step or 0)) or has_raced:
        return Finding("resumed", latest.step)
    if expected.is_too_soon_for(limit, latest.seen_at):
        return Finding("resumed", latest.step)
    return Finding("unclear", latest.step, "It counted its steps from the start.")


def _before_passing(training: Sequence[Point], expected: Expectation, now: float) -> Finding | None:
    """Judge an attempt that is counting from the start, and has not passed the checkpoint yet."""
    latest = training[-1].step or 0
    with_loss = [point for point in training if point.loss is not None]
    losses_at = list(dict.fromkeys(point.step or 0 for point in with_loss))
    speedup, timed_s = (
        _speedup(training, expected.old.step_s),
        training[-1].seen_at - training[0].seen_at,
    )
    if len(losses_at) < 2:
        at_old_pace = speedup is not None and speedup <= 1 / _SAME_PACE and timed_s >= _MIN_PACED_S
        return Finding("from_start", latest) if at_old_pace and expected.old.loss is None else None
    if not _is_start(losses_at[0], losses_at[1], expected):
        return _after_midway(losses_at[0], latest, expected)
    if _has_old_loss(with_loss, expected):
        note = "It counts its steps from the start, but its loss is as low as before."
        return Finding("unclear", latest, note, midway=True)
    # A run that prints its history again does so in a rush, and up to its checkpoint.
    if speedup is None:
        is_history = latest >= _NEAR * expected.most_steps
    else:
        is_history = speedup >= _REPLAY_SPEEDUP
    return Finding("from_start", latest) if _is_lasting(training, now) and not is_history else None


def _is_lasting(points: Sequence[Point], now: float) -> bool:
    """Whether the points came over several reads, or nothing has followed them for a while."""
    first, latest = points[0].seen_at, points[-1].seen_at
    return latest - first >= _MIN_TIMED_S or now - latest >= _MIN_PACED_S


def _speedup(points: Sequence[Point], step_s: float | None) -> float | None:
    """Return how many times as fast as before the steps went, or None if that is unknown."""
    # Only the last point of each read is timed, since a buffer delivers many at once.
    by_read = {point.seen_at: point.step or 0 for point in points}
    if step_s is None or len(by_read) < 2:
        return None
    begin, end = min(by_read), max(by_read)
    return (by_read[end] - by_read[begin]) * step_s / (end - begin)


def _has_old_loss(points: Sequence[Point], expected: Expectation) -> bool:
    """Whether its loss is as low as before, as if it had loaded the weights but counts afresh."""
    first, last = expected.old.first_loss, expected.old.loss
    loss = next((point.loss for point in points if point.loss is not None), None)
    if loss is None or first is None or last is None:
        return False
    return first > 1.5 * last > 0 and loss <= last + (first - last) / 10


def _by_fractions(points: Sequence[Point], old_epoch: float) -> Finding | None:
    """Judge a log that has only fractional epochs, as Hugging Face's has without its bar."""
    epochs = list(dict.fromkeys(p.epoch for p in points if p.epoch and p.loss is not None))
    if len(epochs) < 2:
        return None
    if epochs[0] > 2 * (epochs[1] - epochs[0]):
        is_near = epochs[0] >= old_epoch / 2
        return Finding("resumed") if is_near else Finding("unclear", midway=True)
    return Finding("from_start" if epochs[1] < old_epoch / 2 else "unclear")


def _by_epochs(points: Sequence[Point], expected: Expectation, now: float) -> Finding | None:
    """Judge a log whose steps begin again in each epoch. Epochs may count from 0 or from 1."""
    old = expected.old
    working = [p for p in points if p.epoch is not None and _shows_training(p, expected)]
    if not working:
        return None
    first, latest = working[0], working[-1]
    epoch = first.epoch or 0
    saved = expected.epoch
    at_least = (old.epoch or 0) / 2 if saved is None else saved
    counts_from_zero = expected.replays_nothing or old.first_epoch == 0
    if epoch > 1 or (epoch == 1 and counts_from_zero):
        if epoch >= (at_least if saved is None else saved - 1):
            return Finding("resumed", _global_step(latest, expected))
        note = f"Its first epoch was {epoch:g}, so it may have resumed from an older checkpoint."
        return Finding("unclear", None, note, midway=True)
    if epoch < at_least and (saved is not None or epoch + 2 <= (old.epoch or 0)):
        if _has_old_loss(working, expected):
            return Finding("unclear", midway=True)
        if (latest.epoch or 0) > at_least and not expected.replays_nothing:
            return Finding("unclear", None, "It counted its epochs from the start.")
        return Finding("from_start", latest.step) if _is_lasting(working, now) else None
    if expected.step is not None and first.step:
        # The checkpoint is from the first epoch, in which the two counts of steps are the same.
        same_epoch = [point for point in working if point.epoch == first.epoch]
        progress = old.model_copy(update={"step": None, "total_steps": first.total_steps})
        within = replace(expected, epoch=None, old=progress)
        if finding := _by_steps(same_epoch, within, now):
            return finding
        if latest.epoch == first.epoch:
            return None
    return Finding("unclear") if len(working) >= _POINTS_IN_DOUBT else None


def _shows_training(point: Point, expected: Expectation) -> bool:
    if point.step == 0:
        return False
    if point.loss is not None:
        return True
    is_its_bar = bool(point.step) and point.total_steps == expected.old.total_steps
    return is_its_bar and expected.replays_nothing


def _global_step(point: Point, expected: Expectation) -> int | None:
    if point.step is not None and not point.within_epoch:
        return point.step
    return expected.step


def judge_save(
    position: tuple[int | None, int | None], expected: Expectation
) -> Literal["before", "same", "after"]:
    """Compare a new save's step and epoch with those of the checkpoint."""
    for new, saved in zip(position, (expected.step, expected.epoch), strict=True):
        if new is not None and saved is not None:
            return "before" if new < saved else "same" if new == saved else "after"
    return "same"
