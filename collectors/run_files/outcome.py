"""Judges how a run ended from its logs and checkpoints alone, for when its status is unknown."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from collectors.checkpoints.scan import Checkpoint
from collectors.events import Outcome, RunError
from collectors.logs.reading import Fault, Reading

_POLLS_PER_FLUSH = 2  # a poll can fall in the middle of a flush, which then spans two polls
_MAX_EXIT_S = 30.0  # the time allowed between a run's last flush and its exit
_MAX_REMEMBERED = 16


@dataclass(frozen=True)
class ClearedError:
    """An error or interruption in a log that was followed by progress."""

    error: Fault | None
    interrupted: bool
    cleared_at: float
    moved_at: set[float] = field(default_factory=set)  # the polls that have shown progress since


class ClearedErrors:
    """Tracks errors that were followed by progress, to tell a recovery from a crash.

    Python flushes a buffered stdout as it exits, so old steps can be written after the traceback.
    Only timing distinguishes those steps from a recovery: they come all at once, and then the run
    is gone.
    """

    def __init__(self) -> None:
        self._unconfirmed: deque[ClearedError] = deque(maxlen=_MAX_REMEMBERED)
        self._survived: deque[str] = deque(maxlen=_MAX_REMEMBERED)
        self._polls: deque[float] = deque(maxlen=_POLLS_PER_FLUSH)

    def note_poll(self, now: float) -> None:
        self._polls.append(now)

    def note_cleared(self, error: Fault | None, now: float, interrupted: bool = False) -> None:
        """Record that progress has followed an error or an interruption."""
        self._unconfirmed.append(ClearedError(error, interrupted, now))

    def note_progress(self, now: float) -> None:
        """Record progress. An error counts as survived once progress outlasts one flush."""
        for cleared in list(self._unconfirmed):
            cleared.moved_at.add(now)
            if len(cleared.moved_at) > _POLLS_PER_FLUSH:
                self._unconfirmed.remove(cleared)
                if cleared.error:
                    self._survived.append(_signature(cleared.error))

    def fatal(self, ended_at: float) -> ClearedError | None:
        """Return the error or interruption that ended the run, or None.

        It must have been cleared just before the end. An error that the run has survived before
        does not count.
        """
        since = min([ended_at - _MAX_EXIT_S, *self._polls])
        for cleared in self._unconfirmed:
            survived_before = cleared.error and _signature(cleared.error) in self._survived
            if cleared.cleared_at >= since and not survived_before:
                return cleared
        return None


def _signature(error: Fault) -> str:
    """Return what stays the same when an error recurs: its kind, or its text without numbers."""
    return re.sub(r"\d+", "", error.text) if error.kind == "traceback" else error.kind


def outcome_of(
    reading: Reading,
    error: RunError | None,
    checkpoints: Sequence[Checkpoint],
    *,
    has_final_metrics: bool,
) -> Outcome:
    """Return how the run ended. `checkpoints` are those that this run wrote, oldest first."""
    last = last_with_step(checkpoints)
    # A run that saves on a signal still runs the rest of its script and writes final metrics, so
    # those metrics do not show that it finished.
    stopped_early = reading.interrupted or bool(last and last.stopped_early)
    if error and not has_final_metrics and not (stopped_early and error.kind == "traceback"):
        return "failed"
    if stopped_early and not reading.finished:
        return "cancelled"
    saved_last_step = last and last.complete and _is_final(last)
    saved_last_step = saved_last_step and not reading.more_to_come
    done = has_final_metrics or reading.finished or took_last_step(reading) or saved_last_step
    return "finished" if done else "unknown"


def last_with_step(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the newest checkpoint whose step is known."""
    return next((each for each in reversed(checkpoints) if each.step is not None), None)


def _is_final(checkpoint: Checkpoint) -> bool:
    return checkpoint.step == checkpoint.total_steps or checkpoint.out_of_patience


def took_last_step(reading: Reading) -> bool:
    """Whether the log has reached the last step of the whole run, not of an epoch or a stage."""
    at_total = bool(reading.step and reading.step == reading.total_steps)
    return at_total and not (reading.within_epoch or reading.more_to_come)
