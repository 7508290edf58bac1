"""Which runs a collector follows."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from collectors.config import CollectorSettings
from collectors.events import Event, Gpu
from collectors.host.owners import user_name
from collectors.jobs import JobWatch
from collectors.runs.afar import FileSubject, Hints
from collectors.runs.clues import Subject
from collectors.runs.followed import FollowedRuns
from collectors.runs.locate import ProcessSubject
from collectors.runs.tracker import Census

_MOST_OWN_JOBS = 200


@dataclass(frozen=True)
class Selection:
    subjects: dict[str, Subject]
    gpus: list[Gpu] | None
    activity: list[Event]
    complete: bool = True  # no run is missing for want of an answer from the scheduler


class Scope(Protocol):
    only_job: str | None

    async def select(
        self, census: Census, jobs: JobWatch, runs: FollowedRuns, *, no_gpus: bool
    ) -> Selection: ...


class WholeNode:
    """Every run on this node's GPUs. With no GPU here, our own user's jobs elsewhere."""

    only_job: str | None = None

    def __init__(
        self,
        settings: CollectorSettings,
        began: float,
        has_collector: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._follows_jobs = settings.poll_scheduler and settings.follow_jobs
        self._has_collector, self._node = has_collector, settings.node
        self._began = began
        self._me = user_name(os.geteuid())

    async def select(
        self, census: Census, jobs: JobWatch, runs: FollowedRuns, *, no_gpus: bool
    ) -> Selection:
        subjects: dict[str, Subject] = {}
        for key, run in census.runs.items():
            followed = runs.get(key)
            lacks_log = run.job and followed and not followed.view.logs
            logs = jobs.logs_of(run.job.job, run.started) if run.job and lacks_log else []
            subjects[key] = ProcessSubject(run, logs, from_the_start=run.started > self._began)
        if not (no_gpus and self._follows_jobs):
            return Selection(subjects, census.gpus, [*census.activity])
        mine = (
            FileSubject.of_job(job, Hints(), from_the_start=(job.started or 0) > self._began)
            for job in (jobs.queue.jobs if jobs.queue else ())
            if job.user == self._me
            and job.state in ("running", "suspended")
            and not any(node != self._node and self._has_collector(node) for node in job.gpus)
        )
        subjects |= {each.id: each for each in islice(mine, _MOST_OWN_JOBS)}
        complete = jobs.has_none or jobs.queue is not None
        return Selection(subjects, census.gpus, [*census.activity], complete)
