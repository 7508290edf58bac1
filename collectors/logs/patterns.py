"""Users' own regular expressions, for logs that the general reader misses."""

from collections.abc import Sequence

import regex

GROUPS = ("step", "total_steps", "epoch", "loss", "epoch_seconds")
_TIMEOUT_S = 0.05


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
        self._compiled: list[regex.Pattern[str]] = []
        for pattern in patterns:
            try:
                self._compiled.append(_compile(pattern))
            except ValueError as error:
                self.problems.append(str(error))

    def search(self, line: str) -> dict[str, str]:
        """The text of each named group. An earlier pattern wins over a later one."""
        found: dict[str, str] = {}
        for pattern in tuple(self._compiled):
            try:
                match = pattern.search(line, timeout=_TIMEOUT_S)
            except TimeoutError:
                self._compiled.remove(pattern)
                self.problems.append(
                    f"The log pattern `{pattern.pattern}` was too slow and is no longer used. "
                    "Avoid a repeat inside a repeat, such as `(.*)+`."
                )
                continue
            if match:
                found = {name: text for name, text in match.groupdict().items() if text} | found
        return found
