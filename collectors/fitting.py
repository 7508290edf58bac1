"""Making a very long queue fit into one event."""

from collectors.events import JobsEvent
from collectors.link.frames import MOST_BYTES

_ALWAYS_FIT = 500  # jobs, with the longest names and paths that a scheduler allows
_ROOM_BYTES = MOST_BYTES - 1024  # it is yet to be numbered


def fitted(event: JobsEvent) -> JobsEvent:
    """Gives up the jobs' paths, and then the waiting jobs that are listed last, as need be."""
    if len(event.jobs) <= _ALWAYS_FIT or _fits(event):
        return event
    jobs = [job.model_copy(update={"logs": [], "workdir": None}) for job in event.jobs]
    begun = [job for job in jobs if job.state != "pending"]
    waiting = [job for job in jobs if job.state == "pending"]
    while not _fits(event := event.model_copy(update={"jobs": begun + waiting})) and waiting:
        del waiting[len(waiting) * 3 // 4 :]
    return event


def _fits(event: JobsEvent) -> bool:
    return len(event.model_dump_json().encode()) <= _ROOM_BYTES
