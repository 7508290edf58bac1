"""The result of a check, and helpers for writing its text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from collectors.common.units import plural

_MAX_LISTED = 5


@dataclass(frozen=True)
class Result:
    """One line of the doctor's report. The field names are the keys in `--json` output."""

    check: str  # the name of what was checked, such as "driver"
    status: Literal["ok", "note", "problem"]
    text: str  # what the check found
    mend: str = ""  # the suggested fix


def ok(check: str, text: str) -> Result:
    return Result(check, "ok", text)


def note(check: str, text: str, mend: str = "") -> Result:
    """Return a result for a limit that may be intended, or for something left unchecked."""
    return Result(check, "note", text, mend)


def problem(check: str, text: str, mend: str) -> Result:
    """Return a result that makes the doctor fail. `mend` is the suggested fix."""
    return Result(check, "problem", text, mend)


def problem_from(check: str, error: object) -> Result:
    """Make a problem from a gpuward error: its first sentence is the cause, the rest the fix."""
    cause, full_stop, fix = str(error).partition(". ")
    return problem(check, cause + full_stop.strip(), fix)


def listed(names: Sequence[str]) -> str:
    """Join the first few names with commas, and give the number of the others."""
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


def counted(number: int, thing: str) -> str:
    """Return a count with its noun, as in "1 host" or "2 hosts"."""
    return plural(number, thing)
