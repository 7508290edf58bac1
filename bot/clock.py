"""The bot's clock, and how a time is shown to people."""

import re
import time

from collectors.common.clock import Clock, steady_clock

__all__ = ["Clock", "date_and_time", "parse_weekly_time", "steady_clock", "time_of_day"]

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def time_of_day(moment: float) -> str:
    """Format a Unix time as local time. The zone is shown because readers may be elsewhere."""
    return time.strftime("%a %H:%M %Z", time.localtime(moment))


def date_and_time(moment: float) -> str:
    """Format a Unix time that may be months ago, as in "2027-01-15 08:00 UTC"."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))


def parse_weekly_time(text: str) -> tuple[int, int, int]:
    """Return the weekday (0 is Monday), hour and minute of "Mon 09:00". Raises `ValueError`."""
    if found := re.fullmatch(r"([a-z]{3,}) +([01]?\d|2[0-3]):([0-5]\d)", text.lower()):
        for number, day in enumerate(_WEEKDAYS):
            if day.startswith(found[1]):
                return number, int(found[2]), int(found[3])
    raise ValueError('must be a weekday and a time, such as "Mon 09:00"')
