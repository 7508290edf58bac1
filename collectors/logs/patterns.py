r"""Applies users' own regular expressions, for logs that the built-in parser misreads.

For example, `objective (?P<loss>\S+)` reads the loss from `step 10 objective 0.5`.
"""

import time
from collections.abc import Sequence
from contextlib import suppress

import regex

GROUPS = ("step", "total_steps", "epoch", "loss", "epoch_seconds")
_TIMEOUT_S = 0.1  # for one pattern on one line
# A pattern that always finishes just inside the timeout would still make polls too slow. So each
# pattern has an allowance per line, and is dropped once its accumulated overrun passes a limit.
_ALLOWED_PER_LINE_S = 0.002
_MAX_OVERRUN_S = 0.2


def check_pattern(pattern: str) -> None:
    """Raise ValueError, with the cause and the fix, if the pattern cannot be used."""
    _compile(pattern)


def _compile(pattern: str) -> regex.Pattern[str]:
    known = ", ".join(GROUPS)
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"`{pattern}` is not a regular expression: {error}. Put a backslash before any of "
            "( ) [ ] | + * ? that is meant literally, and in TOML use single quotes."
        ) from None
    if "\b" in pattern:
        raise ValueError(
            f"{pattern!r} holds a backspace, which is what `\\b` means between TOML's double "
            "quotes. Use single quotes."
        )
    if unknown := [name for name in compiled.groupindex if name not in GROUPS]:
        raise ValueError(f"`{pattern}` has an unknown group `{unknown[0]}`. Use one of {known}.")
    if not compiled.groupindex:
        raise ValueError(
            f"`{pattern}` has no named group, so it would read nothing. "
            f"Name one of {known}, as in `(?P<step>\\d+)`."
        )
    return compiled


class UserPatterns:
    """A user's compiled patterns. Invalid and slow ones are dropped and listed in `problems`."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.problems: list[str] = []
        self._overrun_s: dict[regex.Pattern[str], float] = {}
        for pattern in patterns:
            try:
                self._overrun_s[_compile(pattern)] = 0.0
            except ValueError as error:
                self.problems.append(str(error))

    @property
    def in_use(self) -> bool:
        return bool(self._overrun_s)

    def search(self, line: str) -> dict[str, str]:
        """Return the text of each named group that matched. An earlier pattern wins."""
        found: dict[str, str] = {}
        for pattern, overrun_s in list(self._overrun_s.items()):
            started = time.thread_time()
            with suppress(TimeoutError):
                if match := pattern.search(line, timeout=_TIMEOUT_S):
                    found = {name: text for name, text in match.groupdict().items() if text} | found
            spent_s = time.thread_time() - started
            self._overrun_s[pattern] = max(0.0, overrun_s + spent_s - _ALLOWED_PER_LINE_S)
            # The regex timeout also counts other threads' time, so a timeout does not prove that
            # the pattern is slow. This thread's CPU time decides.
            if spent_s > _TIMEOUT_S / 2 or self._overrun_s[pattern] > _MAX_OVERRUN_S:
                del self._overrun_s[pattern]
                self.problems.append(
                    f"The log pattern `{pattern.pattern}` was too slow and is no longer used. "
                    "Avoid a repeat inside a repeat, such as `(.*)+`."
                )
        return found
