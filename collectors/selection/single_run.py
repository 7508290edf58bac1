"""Selects the one run that `gpuward watch` follows, named by its job, log or output folder."""

import glob
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from collectors.checkpoints.final_metrics import read_final_metrics
from collectors.events import Gpu, Job
from collectors.host.lanes import Lane
from collectors.host.processes import ProcessId, live_stat, writers_of
from collectors.run_files.file_only import FileSource, WatchOptions
from collectors.run_files.followed import FollowedRun, FollowedRuns
from collectors.run_files.outcome import took_last_step
from collectors.runs.tracker import RunSnapshot
from collectors.schedulers.poller import JobPoller
from collectors.selection.base import Selection
from collectors.selection.competing_jobs import CompetingJobSearch

# If no job or writer shows that the run has ended, its files must first stay unchanged for this
# many polls, and for at least `_MIN_QUIET_S`.
_POLLS_AFTER_LAST_STEP = 2
_POLLS_AFTER_ERROR = 6
_MIN_QUIET_S = 5.0
# A search for the log's writers reads the open files of every process, so it is done rarely.
_WRITER_SEARCH_INTERVAL_S = 30.0


class SingleRunScope:
    """The `Scope` that selects one file-only run until that run is over.

    If the run's processes are on this node, their GPUs and CPU activity are reported as the run's.
    """

    def __init__(
        self, job_id: str | None, hints: WatchOptions, interval_s: float, now: Callable[[], float]
    ) -> None:
        self.only_job = job_id
        self._options = hints
        self._interval_s = interval_s
        self._now = now
        self._jobless_source = FileSource(
            f"watch:{now():.0f}", now(), None, hints, from_the_start=True
        )
        self._lane = Lane()
        self._writers: set[ProcessId] = set()  # had the log open in two searches in a row
        self._possible_writers: set[ProcessId] = set()  # had the log open in the latest search
        self._next_search_at = 0.0
        has_gate = hints.tuning.keep_under_s or hints.tuning.cancel_over_s
        log_is_glob = glob.has_magic(str(hints.log))
        self._competing_jobs = CompetingJobSearch() if has_gate and log_is_glob else None

    async def select(
        self, census: RunSnapshot, jobs: JobPoller, runs: FollowedRuns, *, no_gpus: bool
    ) -> Selection:
        job = jobs.queue.jobs[0] if jobs.queue and jobs.queue.jobs else None
        source = (
            self._jobless_source if self.only_job is None else _source_of_job(job, self._options)
        )
        followed = runs.get(source.id) if source else None
        # A run that is already over is still followed once, so that the end of its log is read.
        over = followed is not None and (followed.ended or await self._is_over(followed, job))
        if source is None or over:
            return Selection({}, _relabelled(census.gpus, set(), ""), [])
        if self._competing_jobs and job:
            # The search stops once the log is found, since a job that starts later cannot have
            # created that log.
            if not (followed and followed.view.logs and self._competing_jobs.found.answered):
                self._competing_jobs.refresh(jobs, job)
            source = replace(source, rivals=self._competing_jobs.found)
        writer_pids = {process.pid for process in self._writers}
        local_run_ids = {
            key
            for key, run in census.runs.items()
            if (job and run.job and run.job.job in (job.id, *job.aliases))
            or any(process.pid in writer_pids for process in run.processes)
        }
        activity = [
            event.model_copy(update={"run": source.id})
            for event in census.activity
            if event.run in local_run_ids
        ]
        gpus = _relabelled(census.gpus, local_run_ids, source.id)
        return Selection({source.id: source}, gpus, [*activity[:1]])

    async def _is_over(self, followed: FollowedRun, job: Job | None) -> bool:
        if job:
            return job.is_over
        return await self._lane.run(lambda: self._is_over_without_job(followed))

    def _is_over_without_job(self, followed: FollowedRun) -> bool:
        """Whether a run that has no job is over.

        If its log's writers are on this machine, it is over once they have exited. Otherwise it is
        over once its files show an error or the end of training, and have then stayed unchanged.
        """
        files, reading = followed.view, followed.watcher.reading
        if self._writers:
            return not any(map(live_stat, self._writers))
        if files.logs and time.monotonic() >= self._next_search_at:
            # A process counts as a writer only if two searches in a row find it. A process that
            # opens the log for each line is rarely found twice, and its exit would prove nothing.
            holders = writers_of(files.logs)
            self._writers = holders & self._possible_writers
            self._possible_writers = holders
            self._next_search_at = time.monotonic() + (0 if holders else _WRITER_SEARCH_INTERVAL_S)
            if holders:
                return False
        if reading.error or reading.interrupted or (reading.stop and reading.stop.by_scheduler):
            return self._quiet_for(followed, _POLLS_AFTER_ERROR)
        folders: list[Path] = [*files.output_dirs, *files.claims]
        done = reading.finished or took_last_step(reading)
        done = done or read_final_metrics(folders, self._jobless_source.started) is not None
        return done and self._quiet_for(followed, _POLLS_AFTER_LAST_STEP)

    def _quiet_for(self, followed: FollowedRun, polls: int) -> bool:
        return followed.watcher.quiet_s >= max(_MIN_QUIET_S, polls * self._interval_s)


def _source_of_job(job: Job | None, options: WatchOptions) -> FileSource | None:
    if job is None or job.state == "pending":
        return None
    return FileSource.of_job(job, options, from_the_start=True)


def _relabelled(gpus: list[Gpu] | None, local_run_ids: set[str], run_id: str) -> list[Gpu] | None:
    """Return the GPUs with the processes of `local_run_ids` assigned to the watched run.

    Other runs' processes stay listed, but belong to no run.
    """

    def relabel(gpu: Gpu) -> Gpu:
        if not gpu.processes:
            return gpu
        processes = [
            process.model_copy(update={"run": run_id if process.run in local_run_ids else None})
            for process in gpu.processes
        ]
        return gpu.model_copy(update={"processes": processes})

    return None if gpus is None else [relabel(gpu) for gpu in gpus]
