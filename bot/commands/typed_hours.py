"""Reads a range of times of day, and the name of a time zone, as people type them."""

import re
from functools import cache
from zoneinfo import available_timezones

from bot.commands.base import CommandError

_DAY_MINUTES = 24 * 60
_TIME = r"(\d{1,2})(?:[:.h]?(\d\d))?h? ?(am|pm)?"
_RANGE = re.compile(rf"(?:from |between )?{_TIME}(?: ?(?:[-–−]+|to|until|till|and) ?| ){_TIME}")


def hours(typed: str) -> tuple[int, int]:
    """Return the start and end of "22:00-07:00" or "10pm to 7am", in minutes after midnight."""
    text = typed.lower().replace("midnight", "12am").replace("noon", "12pm")
    if found := _RANGE.fullmatch(text):
        times = (found.groups()[:3], found.groups()[3:])
        # In "10-7am", the 10 could be in the morning or in the evening.
        has_half = any(half for _, _, half in times)
        is_unclear = has_half and any(1 <= int(hour) <= 12 and not half for hour, _, half in times)
        start, end = (_minutes(int(hour), int(minute or 0), half) for hour, minute, half in times)
        if start is not None and end is not None and not is_unclear:
            if start == end:
                raise CommandError(
                    "Quiet hours must end at another time than they start. Nothing was changed. "
                    "To hear of nothing, type `/gpus settings off all`."
                )
            return start, end
    raise CommandError(
        "Give a start and an end, as in `/gpus settings quiet 22:00-07:00` or `quiet 10pm-7am`, "
        "or say `quiet off`. Nothing was changed."
    )


def as_text(quiet: tuple[int, int]) -> str:
    """Write a range as `hours` reads it."""
    return "–".join(f"{minutes // 60:02}:{minutes % 60:02}" for minutes in quiet)


def find_timezone(typed: str) -> str | None:
    """The zone that a name such as "europe/berlin" or "New York" stands for."""
    return _zones().get(typed.casefold().replace(" ", "_"))


def _minutes(hour: int, minute: int, half: str | None) -> int | None:
    if minute > 59 or (half and not 1 <= hour <= 12):
        return None
    if half:
        hour = hour % 12 + (12 if half == "pm" else 0)
    minutes = hour * 60 + minute
    return minutes % _DAY_MINUTES if minutes <= _DAY_MINUTES else None


@cache
def _zones() -> dict[str, str]:
    names = sorted(available_timezones())
    # The zones under Etc/ are left out as cities, because the sign of "GMT+2" is reversed there.
    cities = {name.rpartition("/")[2]: name for name in names if not name.startswith("Etc/")}
    return {key.casefold(): name for key, name in (cities | {n: n for n in names}).items()}
