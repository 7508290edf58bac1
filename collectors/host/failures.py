"""Tracks which of a collector's repeated tasks keep failing, and why."""

import logging
from types import TracebackType

from collectors.host.masking import mask
from collectors.host.owners import own_rights

log = logging.getLogger(__name__)

_LASTING_FAILURES = 2  # in a row; a single failure is often a file that was deleted during a read
_MAX_CAUSE_CHARS = 160
_MAX_LOGGED = 32


class Failures:
    """The tasks that failed at their latest attempt.

    A task's name appears in messages, such as "Its checkpoints cannot be read". `subject` says in
    the collector's log whose tasks they are.
    """

    def __init__(self, subject: str = "") -> None:
        self.subject = subject
        self._failing: dict[str, tuple[int, str]] = {}  # the failures in a row, and the last cause
        self._logged: set[tuple[str, type]] = set()

    @property
    def lasting(self) -> dict[str, str]:
        """The cause for each task that keeps failing."""
        failing = self._failing.items()
        return {task: cause for task, (count, cause) in failing if count >= _LASTING_FAILURES}

    def is_new(self, task: str) -> bool:
        """Whether the task has failed, but not yet often enough to count as lasting."""
        return task in self._failing and self._failing[task][0] < _LASTING_FAILURES

    def attempt(self, task: str) -> "_Attempt":
        """Return a context manager that records its block's outcome, and suppresses any error."""
        return _Attempt(self, task)

    def note(self, task: str, error: Exception) -> None:
        """Record a failure. Each kind of error is logged once for each task."""
        count, _ = self._failing.get(task, (0, ""))
        cause = cause_of(error)
        self._failing[task] = (count + 1, cause)
        if (task, type(error)) in self._logged or len(self._logged) >= _MAX_LOGGED:
            return
        self._logged.add((task, type(error)))
        with own_rights():  # formatting a traceback reads gpuward's source files
            trace = None if isinstance(error, OSError) else error
            log.warning("%s: %s (%s).", self.subject, task, cause, exc_info=trace)

    def clear(self, task: str) -> None:
        """Record that the task has succeeded, or is no longer needed."""
        self._failing.pop(task, None)


class _Attempt:
    """The context manager of `Failures.attempt`. A class costs less CPU than `contextmanager`."""

    def __init__(self, failures: Failures, task: str) -> None:
        self._failures, self._task = failures, task

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if error is None:
            self._failures.clear(self._task)
        elif isinstance(error, Exception):
            self._failures.note(self._task, error)
            return True
        return False


def cause_of(error: Exception) -> str:
    """Describe an error in one masked line that starts with its type: `OSError: I/O error`."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    line = mask(text.partition("\n")[0]).encode(errors="replace").decode()
    return f"{type(error).__name__}: {line}".rstrip(": .")[:_MAX_CAUSE_CHARS]
