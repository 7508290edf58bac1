"""Users' own regular expressions, for logs that the general reader misses."""

import time
from collections.abc import Sequence
from contextlib import suppress

import regex

GROUPS = ("step", "total_steps", "epoch", "loss", "epoch_seconds")
_TIMEOUT_S = 0.1
# A pattern that is always just inside the timeout would still swamp a poll.
_ALLOWED_PER_LINE_S = 0.002
_MOST_OVERRUN_S = 0.2


def check_pattern(pattern: str) -> None:
    """Raise ValueError, with the cause and the mend, if the pattern cannot be used."""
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
    def __init__(self, patterns: Sequence[str]) -> None:
        self.problems: list[str] = []
        self._overrun_s: dict[regex.Pattern[str], float] = {}
        for pattern in patterns:
            try:
                self._overrun_s[_compile(pattern)] = 0.0
            except ValueError as error:
                self.problems.append(str(error))

    def search(self, line: str) -> dict[str, str]:
        """The text of each named group. An earlier pattern wins over a later one."""
        found: dict[str, str] = {}
        for pattern, overrun_s in list(self._overrun_s.items()):
            started = time.thread_time()
            with suppress(TimeoutError):
                if match := pattern.search(line, timeout=_TIMEOUT_S):
                    found = {name: text for name, text in match.groupdict().items() if text} | found
            spent_s = time.thread_time() - started
            self._overrun_s[pattern] = max(0.0, overrun_s + spent_s - _ALLOWED_PER_LINE_S)
            # The timeout counts other threads' time too, so it alone does not condemn a pattern.
            if spent_s > _TIMEOUT_S / 2 or self._overrun_s[pattern] > _MOST_OVERRUN_S:
                del self._overrun_s[pattern]
                self.problems.append(
                    f"The log pattern `{pattern.pattern}` was too slow and is no longer used. "
                    "Avoid a repeat inside a repeat, such as `(.*)+`."
                )
        return found
