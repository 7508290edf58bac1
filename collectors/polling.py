"""Calling functions at intervals, whatever is done to the system's clock."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime

from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.interval import IntervalTrigger

Poll = Callable[[], Awaitable[None]]

_LOOK_S = 3.0


class _Every(IntervalTrigger):  # type: ignore[misc]
    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        """After a step forwards, APScheduler would list every poll that it seems to have missed."""
        due: datetime = super().get_next_fire_time(previous_fire_time, now)
        return due if due > now else now + self.interval


async def poll_for_ever(intervals_s: Mapping[Poll, float]) -> None:
    """Each runs at once, and then at its interval. One that hangs holds up only itself."""
    scheduler = AsyncIOScheduler(timezone=UTC)
    for poll, seconds in intervals_s.items():
        scheduler.add_job(
            poll,
            _Every(seconds=seconds, timezone=UTC),
            next_run_time=datetime.now(UTC),
            misfire_grace_time=None,  # the default drops a poll after a 1 s pause
        )
    scheduler.start()
    try:
        while True:
            await asyncio.sleep(_LOOK_S)
            # After a step back, APScheduler would wait for the clock to catch up.
            now = datetime.now(UTC)
            for job in scheduler.get_jobs():
                if job.next_run_time - now > job.trigger.interval:
                    job.modify(next_run_time=now)
    finally:
        scheduler.shutdown(wait=False)
