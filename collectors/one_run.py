"""Following one named run, and no other: by its job, or by its log or folder alone."""

import glob
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from collectors.checkpoints.final_metrics import read_final_metrics
from collectors.events import Gpu, Job
from collectors.host.lanes import Lane
from collectors.host.processes import ProcessId, live_stat, writers_of
from collectors.jobs import JobWatch
from collectors.rivals import RivalSearch
from collectors.runs.afar import FileSubject, Hints
from collectors.runs.followed import Followed, FollowedRuns
from collectors.runs.outcome import took_last_step
from collectors.runs.tracker import Census
from collectors.scope import Selection

_LEAST_QUIET_S = 5.0
_POLLS_AFTER_LAST_STEP = 2
_POLLS_AFTER_ERROR = 6
_LOOK_FOR_WRITERS_S = 30.0


class OneRun:
    """A `Scope`."""

    def __init__(
        self, job_id: str | None, hints: Hints, interval_s: float, now: Callable[[], float]
    ) -> None:
        self.only_job = job_id
        self._hints, self._interval_s, self._now = hints, interval_s, now
        self._files = FileSubject(f"watch:{now():.0f}", now(), None, hints, from_the_start=True)
        self._lane = Lane()
        self._writers: set[ProcessId] = set()
        self._glimpsed: set[ProcessId] = set()
        self._look_at = 0.0
        has_gate = hints.tuning.keep_under_s or hints.tuning.cancel_over_s
        self._rivals = RivalSearch() if has_gate and glob.has_magic(str(hints.log)) else None

    async def select(
        self, census: Census, jobs: JobWatch, runs: FollowedRuns, *, no_gpus: bool
    ) -> Selection:
        job = jobs.queue.jobs[0] if jobs.queue and jobs.queue.jobs else None
        subject = self._files if self.only_job is None else _of_job(job, self._hints)
        followed = runs.get(subject.id) if subject else None
        # One that is already over is still read once, for its last words.
        over = followed is not None and (followed.ended or await self._is_over(followed, job))
        if subject is None or over:
            return Selection({}, _relabelled(census.gpus, set(), ""), [])
        if self._rivals and job:
            # A job that starts after the log was found cannot have made it.
            if not (followed and followed.view.logs and self._rivals.found.answered):
                self._rivals.keep_up(jobs, job)
            subject = replace(subject, rivals=self._rivals.found)
        writers = {each.pid for each in self._writers}
        local = {
            key
            for key, run in census.runs.items()
            if (job and run.job and run.job.job in (job.id, *job.aliases))
            or any(each.pid in writers for each in run.processes)
        }
        activity = [
            e.model_copy(update={"run": subject.id}) for e in census.activity if e.run in local
        ]
        gpus = _relabelled(census.gpus, local, subject.id)
        return Selection({subject.id: subject}, gpus, [*activity[:1]])

    async def _is_over(self, followed: Followed, job: Job | None) -> bool:
        if job:
            return job.is_over
        return await self._lane.run(lambda: self._files_say_over(followed))

    def _files_say_over(self, followed: Followed) -> bool:
        """By its writers, if they are on this machine; or else by what it last wrote."""
        view, reading = followed.view, followed.watcher.reading
        if self._writers:
            return not any(map(live_stat, self._writers))
        if view.logs and time.monotonic() >= self._look_at:
            # One that opens the log for each line is not seen twice running, and proves nothing.
            holding = writers_of(view.logs)
            self._writers, self._glimpsed = holding & self._glimpsed, holding
            self._look_at = time.monotonic() + (0 if holding else _LOOK_FOR_WRITERS_S)
            if holding:
                return False
        if reading.error or reading.interrupted:
            return self._quiet_for(followed, _POLLS_AFTER_ERROR)
        folders: list[Path] = [*view.output_dirs, *view.claims]
        done = reading.finished or took_last_step(reading)
        done = done or read_final_metrics(folders, self._files.started) is not None
        return done and self._quiet_for(followed, _POLLS_AFTER_LAST_STEP)

    def _quiet_for(self, followed: Followed, polls: int) -> bool:
        return followed.watcher.quiet_s >= max(_LEAST_QUIET_S, polls * self._interval_s)


def _of_job(job: Job | None, hints: Hints) -> FileSubject | None:
    if job is None or job.state == "pending":
        return None
    return FileSubject.of_job(job, hints, from_the_start=True)


def _relabelled(gpus: list[Gpu] | None, ours: set[str], run_id: str) -> list[Gpu] | None:
    """Other runs' processes stay in sight, but are no runs of this watch."""

    def relabel(gpu: Gpu) -> Gpu:
        processes = gpu.processes and [
            each.model_copy(update={"run": run_id if each.run in ours else None})
            for each in gpu.processes
        ]
        return gpu.model_copy(update={"processes": processes})

    return None if gpus is None else [relabel(gpu) for gpu in gpus]
