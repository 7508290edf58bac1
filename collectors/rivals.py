"""Finding the owner's other jobs that could write the log which a speed gate goes by."""

import asyncio
import math
import time

from collectors.events import Job
from collectors.jobs import JobWatch
from collectors.runs.afar import Rivals
from collectors.schedulers.base import Queue, SchedulerError
from collectors.units import HOUR

# A job that is older than this has made its own log, which the glob then matches too.
_LONGEST_START_UP_S = HOUR


class RivalSearch:
    def __init__(self) -> None:
        self.found = Rivals()
        self._starts: dict[str, float] = {}
        self._after: Queue | None = None
        self._asking: asyncio.Task[None] | None = None

    def keep_up(self, jobs: JobWatch, job: Job) -> None:
        """Ask once after each of the job's own polls. It never waits."""
        if jobs.queue is not self._after and (self._asking is None or self._asking.done()):
            self._after, self._asking = jobs.queue, asyncio.create_task(self._ask(jobs, job))

    async def _ask(self, jobs: JobWatch, job: Job) -> None:
        asked_at = time.time()
        try:
            queue = await (await jobs.scheduler()).queue(job.user)
        except SchedulerError:
            self.found = Rivals(asked_at, first_start=-math.inf, answered=False)
            return
        self._starts |= {each.id: each.started or 0 for each in queue.jobs if _rivals(each, job)}
        self.found = Rivals(asked_at, min(self._starts.values(), default=None), answered=True)


def _rivals(other: Job, job: Job) -> bool:
    if other.id == job.id or other.state == "pending" or other.workdir != job.workdir:
        return False
    earlier_s = (job.started or 0) - (other.started or 0)
    return earlier_s < (0 if other.is_over else _LONGEST_START_UP_S)
