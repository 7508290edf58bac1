"""Tells the lines that belong to a run's end from those that the run has trained on after."""

from collectors.common.units import MINUTE
from collectors.logs.messages import last_message
from collectors.logs.reading import Reading, Stop

# How long a run may train on after a request to stop. A scheduler's grace period can be long.
_MAX_STOPPING_S = 2 * MINUTE
_MAX_GRACE_S = 15 * MINUTE
_POLLS_PER_FLUSH = 2  # old steps from a buffer arrive within this many polls


class LastLines:
    """A log's latest request to stop and its latest messages, with their ages."""

    def __init__(self) -> None:
        self._stop: Stop | None = None
        self._stop_at = self._progress_at = 0.0
        self._polls_since: dict[str, int] = {}  # by message: the later polls that showed progress

    def note(self, reading: Reading, now: float, *, moved: bool) -> None:
        """Record a reading. `moved` means that it shows new progress."""
        if reading.stop != self._stop:
            self._stop, self._stop_at = reading.stop, now
        if moved:
            self._progress_at = now
        if reading.messages or self._polls_since:
            known = self._polls_since
            self._polls_since = {m: known[m] + moved if m in known else 0 for m in reading.messages}

    @property
    def stop(self) -> Stop | None:
        """The request to stop, unless the run has trained on for too long to have obeyed it."""
        limit_s = _MAX_GRACE_S if self._stop and self._stop.by_scheduler else _MAX_STOPPING_S
        return self._stop if self._progress_at - self._stop_at < limit_s else None

    @property
    def message(self) -> str | None:
        """The message that most likely explains an exit, with secrets masked."""
        ages = self._polls_since.items()
        return last_message([message for message, polls in ages if polls < _POLLS_PER_FLUSH])
