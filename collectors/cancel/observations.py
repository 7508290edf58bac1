"""Follows each new save from poll to poll: when it last changed, and whether the run moved on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from collectors.cancel.shapes import SaveShape, shape_of
from collectors.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True)
class Progress:
    """What the run's log shows, read after its checkpoints were listed."""

    position: str | None = None  # changes with each report of progress; None if there is none
    usual_gap_s: float | None = None  # between those reports
    error: str | None = None  # the error that the log has shown since its last progress
    step: int | None = None


@dataclass
class Observation:
    """One state of a new save's files, from when it was first seen."""

    shape: SaveShape
    seen_at: float
    progress: Progress | None = None  # the log at its first read after that
    polls: int = 1
    moved_on: bool = False
    # Only some of its files were written since the last state after which the run moved on.
    partly_rewritten: bool = False
    # The log's position, if its only move has been to a step no later than the save's. That may be
    # old lines that were flushed in the middle of the save.
    caught_up_to: str | None = None


class SaveObserver:
    """Keeps the observations of one cancel."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._observed: dict[Path, Observation] = {}
        # The files' times in the latest state after which the run moved on, by path.
        self._moved_on_from: dict[str, float] = {}
        # The log has moved only together with a save, as one with a line per epoch does.
        self.log_moves_with_saves = False

    def observe(
        self, new: Sequence[Checkpoint], progress: Progress | None
    ) -> dict[Path, Observation]:
        """Apply one poll, and return an observation for each of the `new` saves."""
        before = self._observed
        self._observed = {each.path: self._observe(each, progress) for each in new}
        for path in before.keys() - self._observed.keys():  # it was deleted for the next one
            self.log_moves_with_saves |= _log_moved_at_its_end(before[path], progress)
        return self._observed

    def _observe(self, checkpoint: Checkpoint, progress: Progress | None) -> Observation:
        """Note whether the save has changed, and whether the run has moved on since it last did."""
        before = self._observed.get(checkpoint.path)
        times = {str(path): stamp.written for path, stamp in checkpoint.files.items()}
        if before and _stamps(before.shape) == _stamps_of(checkpoint):
            before.progress = before.progress or progress
            before.polls += 1
            if progress and _log_has_moved(before, progress):
                before.moved_on, self.log_moves_with_saves = True, False
                self._moved_on_from |= times
                if progress.step is not None and progress.step <= (checkpoint.step or -1):
                    before.caught_up_to = progress.position
            elif progress and progress.position != before.caught_up_to:
                before.caught_up_to = None
            return before
        if before and _log_moved_at_its_end(before, progress):
            self.log_moves_with_saves = True
        unchanged = any(self._moved_on_from.get(path) == at for path, at in times.items())
        return Observation(shape_of(checkpoint), self._now(), progress, partly_rewritten=unchanged)


def _log_has_moved(save: Observation, progress: Progress) -> bool:
    """Whether `progress` is the log's first move since this state of a save was seen."""
    first_read = None if save.moved_on else save.progress
    return first_read is not None and progress.position != first_read.position


def _log_moved_at_its_end(save: Observation, progress: Progress | None) -> bool:
    """Whether the log stood still beside a save, and moved only when the save was replaced."""
    return progress is not None and save.polls > 1 and _log_has_moved(save, progress)


def _stamps(save: SaveShape) -> dict[str, tuple[int, float]]:
    return {path: (member.size_bytes, member.written) for path, member in save.members.items()}


def _stamps_of(checkpoint: Checkpoint) -> dict[str, tuple[int, float]]:
    return {str(path): (stamp.size, stamp.written) for path, stamp in checkpoint.files.items()}
