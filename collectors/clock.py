"""Time that never steps."""

import asyncio
import logging
import time
from collections.abc import Callable

from collectors.units import format_duration

log = logging.getLogger(__name__)

Clock = Callable[[], float]

_LOOK_S = 3.0
_LEAST_STEP_S = 5.0


def steady_clock() -> Clock:
    """Unix seconds, counted on from now whatever is done to the system's clock."""
    # Unlike the monotonic clock, this one goes on while a workstation sleeps.
    offset = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return lambda: offset + time.clock_gettime(time.CLOCK_BOOTTIME)


async def report_steps() -> None:
    """Say when the system's clock is set, since the times that we show will not follow it."""
    steady = steady_clock()
    while True:
        await asyncio.sleep(_LOOK_S)
        if abs(step_s := time.time() - steady()) >= _LEAST_STEP_S:
            steady = steady_clock()
            log.warning(
                "The clock was set %s by %s. gpuward keeps its own time until it restarts.",
                "forwards" if step_s > 0 else "back",
                format_duration(abs(step_s)),
            )
