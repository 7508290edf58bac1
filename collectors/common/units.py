"""Parses and formats durations, sizes and counts."""

import math
import re
from contextlib import suppress

MIB = 1024 * 1024
MINUTE = 60.0
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_UNIT_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], MINUTE),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], HOUR),
    **dict.fromkeys(["d", "day", "days"], DAY),
}
_AMOUNT = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = re.compile(rf"({_AMOUNT})\s*([a-z]+)\s*")  # an amount and its unit, such as "30m"


def parse_duration(value: object) -> float:
    """Return the seconds in a number, or in text such as "90s" or "1h30m", or raise ValueError."""
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        with suppress(OverflowError):
            seconds = float(value)
    elif isinstance(value, str) and len(value) <= 64:
        text = value.strip().lower()
        if re.fullmatch(_AMOUNT, text):
            seconds = float(text)
        elif text and not _TERM.sub("", text):
            terms = _TERM.findall(text)
            seconds = sum(float(count) * _UNIT_SECONDS.get(unit, math.nan) for count, unit in terms)
    if not math.isfinite(seconds) or seconds < 0:
        raise ValueError('must be a number of seconds, or a duration such as "90s", "5m", "1h30m"')
    return seconds


def format_duration(seconds: float) -> str:
    """Format a duration with at most two units, as in "45s", "3m 10s" or "2d 4h"."""
    whole = max(0, round(seconds))
    for size, unit, part, part_unit in ((DAY, "d", HOUR, "h"), (HOUR, "h", MINUTE, "m")):
        if whole >= size:
            return _two_units(int(whole // size), unit, int(whole % size // part), part_unit)
    if whole >= MINUTE:
        return _two_units(whole // 60, "m", whole % 60, "s")
    return f"{whole}s"


def _two_units(count: int, unit: str, rest: int, rest_unit: str) -> str:
    return f"{count}{unit} {rest}{rest_unit}" if rest else f"{count}{unit}"


def format_mib(mib: float) -> str:
    """Format a size given in MiB, as in "512 MiB" or "1.5 GiB"."""
    return f"{mib / 1024:.1f} GiB" if mib >= 1024 else f"{mib:.0f} MiB"


def format_size(size_bytes: int) -> str:
    """Format a file's size, as in "12 KiB" or "1.5 GiB"."""
    return (
        format_mib(size_bytes / MIB) if size_bytes >= 10 * MIB else f"{size_bytes / 1024:,.0f} KiB"
    )


def plural(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 GPU" or "1,024 GPUs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
