"""A clock that does not jump when the system clock is set (stepped)."""

import asyncio
import logging
import time
from collections.abc import Callable

from collectors.common.units import format_duration

log = logging.getLogger(__name__)

Clock = Callable[[], float]  # returns Unix seconds

_CHECK_INTERVAL_S = 3.0
_MIN_STEP_S = 5.0  # a smaller change of the system clock is not logged


def steady_clock() -> Clock:
    """Return a clock that starts at the system time and ignores later steps of that time."""
    # Unlike CLOCK_MONOTONIC, CLOCK_BOOTTIME keeps counting while a workstation is suspended.
    offset = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return lambda: offset + time.clock_gettime(time.CLOCK_BOOTTIME)


async def log_clock_steps() -> None:
    """Log a warning whenever the system clock is stepped. Runs until cancelled.

    The times that gpuward shows come from a steady clock, so they do not follow the step.
    """
    steady = steady_clock()
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_S)
        if abs(step_s := time.time() - steady()) >= _MIN_STEP_S:
            steady = steady_clock()
            log.warning(
                "The clock was set %s by %s. gpuward keeps its own time until it restarts.",
                "forwards" if step_s > 0 else "back",
                format_duration(abs(step_s)),
            )
