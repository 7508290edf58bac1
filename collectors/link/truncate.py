"""Shrinks a very long scheduler queue so that it fits into one event."""

from collectors.events import JobsEvent
from collectors.link.frames import MAX_BYTES

# This many jobs fit even if each has the longest names and paths that a scheduler allows.
_JOBS_THAT_ALWAYS_FIT = 500
_MAX_EVENT_BYTES = MAX_BYTES - 1024  # leaves room for the link to add `stream` and `seq`


def truncate_jobs_event(event: JobsEvent) -> JobsEvent:
    """Return the event, reduced if it is over the size limit.

    The jobs' paths are removed first. If that is not enough, the last pending jobs are removed.
    """
    if len(event.jobs) <= _JOBS_THAT_ALWAYS_FIT or _fits(event):
        return event
    jobs = [job.model_copy(update={"logs": [], "workdir": None}) for job in event.jobs]
    started = [job for job in jobs if job.state != "pending"]
    pending = [job for job in jobs if job.state == "pending"]
    while True:
        event = event.model_copy(update={"jobs": started + pending})
        if not pending or _fits(event):
            return event
        del pending[len(pending) * 3 // 4 :]  # the last quarter


def _fits(event: JobsEvent) -> bool:
    return len(event.model_dump_json().encode()) <= _MAX_EVENT_BYTES
