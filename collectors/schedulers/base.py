"""Defines the interface that every scheduler client implements, and two that a client may add."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from collectors.events import Job
from collectors.host.children import CommandResult
from collectors.requests import Requeue, RequeueJob

# A collector with no scheduler refuses a request about a job or a node with exactly these words.
NO_SCHEDULER = "no scheduler was found"


class SchedulerError(Exception):
    """The scheduler did not answer, or refused. Treat its jobs as unknown, not as ended."""


RunCommand = Callable[[Sequence[str], Mapping[str, str], float], Awaitable[CommandResult]]
"""Runs a command, locally or on another host, given argv, extra variables and a timeout in seconds.

Raises TimeoutError or OSError.
"""


@dataclass(frozen=True)
class Queue:
    """The scheduler's jobs and nodes at one poll."""

    jobs: list[Job]
    nodes: dict[str, str | None]  # why each node is out of service, or None if it is in service
    only_mine: bool = False  # other users' jobs are hidden, or were not asked for
    # The nodes on which an ordinary job cannot start, each with its state.
    closed_nodes: dict[str, str] = field(default_factory=dict)


class Scheduler(Protocol):
    """A client of one scheduler. Every method has a timeout, and may raise `SchedulerError`."""

    name: str  # slurm, gridengine or kubernetes, as in the settings

    async def queue(self, user: str | None = None) -> Queue:
        """Return every job, or one user's jobs, including those that have just ended.

        The number of commands that a call runs is bounded, and does not grow from poll to poll.
        """

    async def job(self, job_id: str) -> Job | None:
        """Return one job with all its details, or None if the scheduler does not know it."""

    async def end(self, job_id: str, user: str, *, abruptly: bool = False) -> None:
        """Cancel exactly that job or array task, provided that it belongs to `user`.

        The job may still be running on return, so the caller must check its state. `abruptly`
        avoids SIGTERM, which would start a checkpoint save that is then cut short.
        """


@runtime_checkable
class Requeuer(Protocol):
    """A `Scheduler` that can run a job again."""

    async def requeue(self, request: RequeueJob, now: float) -> Requeue:
        """Take the request's step as far as it can go without a long wait.

        What has been done is read from the scheduler, so a call may be repeated or cut short at any
        moment. Raises `RefusedError` if a retry will not help, and `SchedulerError` if it may.
        """


@runtime_checkable
class Drainer(Protocol):
    """A `Scheduler` that can stop starting jobs on a node."""

    async def drain(self, node: str, reason: str | None) -> str:
        """Drain the node, or undo that if `reason` is None. Return a sentence on what was done.

        Raises `RefusedError` if a retry will not help, and `SchedulerError` if it may.
        """
