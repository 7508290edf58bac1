"""Calls async functions at fixed intervals, even if the system clock is stepped."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

log = logging.getLogger(__name__)

Poll = Callable[[], Awaitable[None]]


async def poll_forever(intervals_s: Mapping[Poll, float]) -> None:
    """Call each function at once and then at its interval, until cancelled.

    A call that hangs delays only the later calls of the same function. Missed calls are skipped.
    """
    began = asyncio.get_running_loop().time()
    async with asyncio.TaskGroup() as group:
        for poll, interval_s in intervals_s.items():
            group.create_task(_repeat(poll, interval_s, began))


async def _repeat(poll: Poll, interval_s: float, began: float) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    while True:
        called_at = loop.time()
        try:
            await poll()
        except (Exception, asyncio.CancelledError):  # a poll may await something that was cancelled
            if not task.cancelling():
                log.exception("A poll failed. Trying again.")
        if task.cancelling():
            raise asyncio.CancelledError
        # A late call is not followed at once by the next, since rates need time between readings.
        earliest = max(loop.time(), called_at + interval_s / 2)
        # All the schedules count from one moment, so that polls that are due together wake the
        # process only once.
        due = earliest + (began - earliest) % interval_s
        await asyncio.sleep(due - loop.time())
