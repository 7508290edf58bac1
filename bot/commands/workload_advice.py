"""What a cancel's prompt says about a Kubernetes workload."""

from bot.state.jobs import JobInfo
from bot.state.run import Run
from collectors.run_files.containers.volumes import VANISHING_SAVES

_SUSPENDED = "Its {kind} would be suspended, so that its pods stay stopped until it is resumed."
_BY_STOPPING = {
    "suspend": _SUSPENDED,
    "abort": _SUSPENDED,
    "scale": "A {kind} cannot be suspended, so it would be scaled to 0, which stops all its pods.",
    "delete": "A pod with no controller cannot be suspended, so it would be deleted, with its log.",
}
_CANNOT_STOP = "gpuward cannot suspend a {kind}, so its controller may start the run again."


def for_job(job: JobInfo) -> list[str]:
    """Say what a cancel would do to the job, if it is a workload."""
    if (workload := job.workload) is None:
        return []
    return [_BY_STOPPING.get(workload.stopping or "", _CANNOT_STOP).format(kind=workload.kind)]


def for_saves(run: Run) -> list[str]:
    """Warn if the run's checkpoints would be deleted with its pod."""
    spots = (spot for part in run.live_parts for spot in part.blind_spots)
    return sorted({spot for spot in spots if spot.startswith(VANISHING_SAVES)})
