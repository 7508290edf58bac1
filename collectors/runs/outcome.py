"""How a run ended, by what it left behind. Only its parent learns its exit status."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from collectors.checkpoints.scan import Checkpoint
from collectors.events import Outcome, RunError
from collectors.logs.reading import Fault, Reading

_POLLS_OF_ONE_FLUSH = 2  # a poll can come in the middle of it
_EXITING_S = 30.0
_MOST_REMEMBERED = 16


@dataclass(frozen=True)
class Setback:
    error: Fault | None
    interrupted: bool
    cleared_at: float
    moved_at: set[float] = field(default_factory=set)


class Setbacks:
    """Errors and interruptions that were followed by progress.

    Python flushes a buffered stdout as it exits, so old steps can land after the traceback. Only
    their timing tells them from a recovery: they come all at once, and then the run is gone.
    """

    def __init__(self) -> None:
        self._doubted: deque[Setback] = deque(maxlen=_MOST_REMEMBERED)
        self._survived: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self._polls: deque[float] = deque(maxlen=_POLLS_OF_ONE_FLUSH)

    def note_poll(self, now: float) -> None:
        self._polls.append(now)

    def note_cleared(self, error: Fault | None, now: float, interrupted: bool = False) -> None:
        self._doubted.append(Setback(error, interrupted, now))

    def note_progress(self, now: float) -> None:
        for each in list(self._doubted):
            each.moved_at.add(now)
            if len(each.moved_at) > _POLLS_OF_ONE_FLUSH:
                self._doubted.remove(each)
                self._survived += [_gist(each.error)] if each.error else []

    def fatal(self, ended_at: float) -> Setback | None:
        """The one that the run did not outlive. One that it has outlived before is not it."""
        since = min([ended_at - _EXITING_S, *self._polls])
        last = (each for each in self._doubted if each.cleared_at >= since)
        return next((x for x in last if not x.error or _gist(x.error) not in self._survived), None)


def _gist(error: Fault) -> str:
    return re.sub(r"\d+", "", error.text) if error.kind == "traceback" else error.kind


def outcome_of(
    reading: Reading,
    error: RunError | None,
    checkpoints: Sequence[Checkpoint],
    *,
    has_final_metrics: bool,
) -> Outcome:
    """`checkpoints` are those that this run wrote, oldest first."""
    last = next((each for each in reversed(checkpoints) if each.step is not None), None)
    # After a save on a signal, the rest of the script runs and writes its metrics all the same.
    stopped_early = reading.interrupted or bool(last and last.stopped_early)
    if error and not has_final_metrics and not (stopped_early and error.kind == "traceback"):
        return "failed"
    if stopped_early and not reading.finished:
        return "cancelled"
    saved_last_step = last and last.complete and last.step == last.total_steps
    saved_last_step = saved_last_step and not reading.more_to_come
    done = has_final_metrics or reading.finished or took_last_step(reading) or saved_last_step
    return "finished" if done else "unknown"


def took_last_step(reading: Reading) -> bool:
    counted_out = bool(reading.step and reading.step == reading.total_steps)
    return counted_out and not (reading.within_epoch or reading.more_to_come)
