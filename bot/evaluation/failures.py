"""Keeps an exception in one piece of the engine's work from stopping the rest."""

from collections.abc import Iterable, Iterator
from logging import Logger
from typing import TypeVar

T = TypeVar("T")


class Failures:
    """Logs exceptions, once for each kind of work."""

    def __init__(self, log: Logger) -> None:
        self._log = log
        self._logged: set[str] = set()

    def isolated(self, work: str, changes: Iterable[T]) -> Iterator[T]:
        """Yield the changes, and log an exception instead of raising it.

        The state that caused the exception is stored, so a restart would only crash again.
        """
        try:
            yield from changes
        except Exception:
            self.note(work)

    def note(self, work: str, subject_key: str = "") -> None:
        """Log the current exception, unless this kind of work has failed before."""
        if work not in self._logged:
            self._logged.add(work)
            where = f" on {subject_key}" if subject_key else ""
            self._log.exception("%s failed%s. The rest of the bot keeps running.", work, where)
