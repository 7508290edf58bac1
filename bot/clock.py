"""The bot's time, and how it is shown."""

import time

from collectors.clock import Clock, steady_clock

__all__ = ["Clock", "steady_clock", "time_of_day"]


def time_of_day(moment: float) -> str:
    """Local time, with its zone, since readers may be elsewhere."""
    return time.strftime("%a %H:%M %Z", time.localtime(moment))
