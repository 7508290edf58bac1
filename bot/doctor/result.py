"""What a check found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

_LISTED = 5


@dataclass(frozen=True)
class Result:
    check: str
    status: Literal["ok", "note", "problem"]
    text: str
    mend: str = ""


def ok(check: str, text: str) -> Result:
    return Result(check, "ok", text)


def note(check: str, text: str, mend: str = "") -> Result:
    """A limit that may well be intended, or something that could not be checked."""
    return Result(check, "note", text, mend)


def problem(check: str, text: str, mend: str) -> Result:
    return Result(check, "problem", text, mend)


def problem_from(check: str, error: object) -> Result:
    """Our errors give the cause in their first sentence, and the mend in the rest."""
    text, stop, mend = str(error).partition(". ")
    return problem(check, text + stop.strip(), mend)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
