"""Time that never steps."""

import time
from collections.abc import Callable

Clock = Callable[[], float]


def steady_clock() -> Clock:
    """Unix seconds, counted on from now whatever is done to the system's clock."""
    # Unlike the monotonic clock, this one goes on while a workstation sleeps.
    offset = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return lambda: offset + time.clock_gettime(time.CLOCK_BOOTTIME)
