"""Finds the owner's other jobs whose logs could match the speed gate's glob."""

import asyncio
import math
import time

from collectors.common.units import HOUR
from collectors.events import Job
from collectors.run_files.file_only import CompetingJobs
from collectors.schedulers.base import Queue, SchedulerError
from collectors.schedulers.poller import JobPoller

# A job that started this long before the watched job has already created its own log. The glob then
# has several matches, which puts the log in doubt anyway.
_MAX_START_UP_S = HOUR


class CompetingJobSearch:
    """Asks the scheduler for competing jobs in the background. `found` is the latest result."""

    def __init__(self) -> None:
        self.found = CompetingJobs()
        self._start_times: dict[str, float] = {}  # by job id; kept after a job leaves the queue
        self._last_queue: Queue | None = None
        self._query: asyncio.Task[None] | None = None

    def refresh(self, jobs: JobPoller, job: Job) -> None:
        """Start a query, at most once after each poll of the watched job. This never waits."""
        if jobs.queue is not self._last_queue and (self._query is None or self._query.done()):
            self._last_queue = jobs.queue
            self._query = asyncio.create_task(self._query_scheduler(jobs, job))

    async def _query_scheduler(self, jobs: JobPoller, job: Job) -> None:
        asked_at = time.time()
        try:
            queue = await (await jobs.scheduler()).queue(job.user)
        except SchedulerError:
            # Without an answer, assume a competing job that is older than any log.
            self.found = CompetingJobs(asked_at, first_start=-math.inf, answered=False)
            return
        self._start_times |= {
            other.id: other.started or 0 for other in queue.jobs if _competes(other, job)
        }
        self.found = CompetingJobs(
            asked_at, min(self._start_times.values(), default=None), answered=True
        )


def _competes(other: Job, job: Job) -> bool:
    """Whether `other` could have created a log in the working folder while `job` was starting."""
    if other.id == job.id or other.state == "pending" or other.workdir != job.workdir:
        return False
    head_start_s = (job.started or 0) - (other.started or 0)
    if other.is_over:
        return head_start_s < 0
    return head_start_s < _MAX_START_UP_S
