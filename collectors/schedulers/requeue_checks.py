"""The refusals of a requeue that are the same under every scheduler."""

from typing import TypeVar

from collectors.events import Job, Record
from collectors.requests import RefusedError, RequeueJob

# Start times come in whole seconds, and from the scheduler's clock.
_START_MARGIN_S = 2.0

Attempt = TypeVar("Attempt", bound=Record)


def check_job_owner(job: Job, request: RequeueJob) -> None:
    """Raise `RefusedError` unless the job belongs to the request's user."""
    if job.user != request.user:
        raise RefusedError(f"job {job.id} belongs to {job.user}, not to {request.user}")


def check_not_cancelled(job: Job) -> None:
    """Raise `RefusedError` if the job was cancelled. Slurm itself would revive it."""
    if job.state == "cancelled":
        raise cancelled(job)


def check_same_attempt(job: Job, request: RequeueJob, now: float) -> None:
    """Raise `RefusedError` unless the job's present attempt is the one that holds the run."""
    if job.started is None:
        raise RefusedError(f"job {job.id} is already waiting in the queue")
    if job.started > now - request.run_age_s + _START_MARGIN_S:
        raise requeued_by_others(job)


def cancelled(job: Job) -> RefusedError:
    """Return the refusal for a job that has been cancelled."""
    return RefusedError(
        f"job {job.id} was cancelled, and gpuward does not undo that. Submit it again"
    )


def requeued_by_others(job: Job) -> RefusedError:
    """Return the refusal for a job that has moved on to an attempt that was not asked about."""
    return RefusedError(f"job {job.id} has been requeued since, so gpuward left it alone")


def not_held(job: Job) -> RefusedError:
    """Return the refusal for a `release` that no `hold` came before."""
    return RefusedError(f"job {job.id} has not been requeued, so there is nothing to release")


def read_attempt(kind: type[Attempt], request: RequeueJob) -> Attempt:
    """Parse the value that `check` gave. Raises `RefusedError` if the request lacks it."""
    try:
        return kind.model_validate_json(request.attempt)
    except ValueError:
        raise RefusedError(
            f"the request does not say which attempt of job {request.job} to replace. "
            "Ask for the restart again"
        ) from None
