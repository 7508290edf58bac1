"""Defines how a collector chooses its runs, and the default choice: every run on the node."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from collectors.config import CollectorSettings
from collectors.events import Event, Gpu
from collectors.host.owners import user_name
from collectors.run_files.file_only import FileSource, WatchOptions
from collectors.run_files.followed import FollowedRuns
from collectors.run_files.locate import ProcessSource
from collectors.run_files.locations import RunSource
from collectors.runs.tracker import RunSnapshot
from collectors.schedulers.poller import JobPoller
from collectors.selection.gpu_jobs import GpuJobs

_MAX_OWN_JOBS = 200


@dataclass(frozen=True)
class Selection:
    """The runs to follow after one sample, and the GPUs and activity to publish with them."""

    subjects: dict[str, RunSource]  # by run id
    gpus: list[Gpu] | None
    activity: list[Event]
    complete: bool = True  # False if runs may be missing because the scheduler has not answered yet
    # The ids of the jobs' runs whose training has just reached a GPU. They have not ended.
    replaced: Sequence[str] = ()


class Scope(Protocol):
    """A strategy for choosing which runs to follow."""

    only_job: str | None  # if set, the scheduler is asked about this job alone

    async def select(
        self, census: RunSnapshot, jobs: JobPoller, runs: FollowedRuns, *, no_gpus: bool
    ) -> Selection:
        """Choose the runs to follow. `census` holds the local runs of the latest sample."""


class NodeScope:
    """The `Scope` that selects every run on this node's GPUs, and the jobs that hold them.

    On a node with no GPU, such as a login node, it selects the jobs of gpuward's own user as
    file-only runs. A job on a node that has its own collector is left to that collector.
    """

    only_job: str | None = None

    def __init__(
        self,
        settings: CollectorSettings,
        began: float,
        has_collector: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._in_pods = settings.scheduler == "kubernetes"
        self._follows_jobs = settings.poll_scheduler and settings.follow_jobs
        self._has_collector = has_collector
        self._node = settings.node
        self._started_at = began
        self._own_user = user_name(os.geteuid())
        self._gpu_jobs = GpuJobs(settings.node, began, has_collector)
        self._logs_before_gpus: dict[str, list[str]] = {}  # by the id of a live training

    async def select(
        self, census: RunSnapshot, jobs: JobPoller, runs: FollowedRuns, *, no_gpus: bool
    ) -> Selection:
        # A pod has no files that can be read before it has a run, or from afar.
        gpu_jobs, replaced = ([], {}) if self._in_pods else self._gpu_jobs.select(census, jobs)
        self._hand_over_logs(replaced, census, runs)
        sources: dict[str, RunSource] = {}
        for key, run in census.runs.items():
            followed = runs.get(key)
            lacks_log = run.job and followed and not followed.view.logs
            logs = jobs.logs_of(run.job.job, run.started) if run.job and lacks_log else []
            is_new = run.started > self._started_at
            sources[key] = ProcessSource(run, logs, is_new, self._logs_before_gpus.get(key, ()))
        if self._in_pods:
            return Selection(sources, census.gpus, [*census.activity], census.complete)
        sources |= {source.id: source for source in gpu_jobs}
        if not (no_gpus and self._follows_jobs):
            activity: list[Event] = [*census.activity]
            return Selection(sources, census.gpus, activity, self._gpu_jobs.complete, [*replaced])
        own_jobs = (
            FileSource.of_job(
                job, WatchOptions(), from_the_start=(job.started or 0) > self._started_at
            )
            for job in (jobs.queue.jobs if jobs.queue else ())
            if job.user == self._own_user
            and job.state in ("running", "suspended")
            and not any(node != self._node and self._has_collector(node) for node in job.gpus)
        )
        sources |= {source.id: source for source in islice(own_jobs, _MAX_OWN_JOBS)}
        complete = jobs.no_scheduler or jobs.queue is not None
        return Selection(sources, census.gpus, [*census.activity], complete)

    def _hand_over_logs(
        self, replaced: dict[str, list[str]], census: RunSnapshot, runs: FollowedRuns
    ) -> None:
        """Remember a job's logs for its training. Of several trainings, any could own each log."""
        for key in self._logs_before_gpus.keys() - census.runs.keys():
            del self._logs_before_gpus[key]
        for job_run, trainings in replaced.items():
            if len(trainings) == 1 and (followed := runs.get(job_run)):
                self._logs_before_gpus[trainings[0]] = list(followed.view.logs.values())
