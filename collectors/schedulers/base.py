"""What gpuward needs of a scheduler."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from collectors.events import Job


class SchedulerError(Exception):
    """The scheduler did not answer, or refused. Its jobs are unknown, not gone."""


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    errors: str


RunCommand = Callable[[Sequence[str], Mapping[str, str], float], Awaitable[Finished]]
"""Runs arguments with more variables and a timeout. Raises TimeoutError or OSError."""


@dataclass(frozen=True)
class Queue:
    jobs: list[Job]
    nodes: dict[str, str | None]  # each node, and why it is out of service, if it is
    only_mine: bool = False  # other users' jobs are hidden, or were not asked for


class Scheduler(Protocol):
    """Every method may raise `SchedulerError`, and none waits for long."""

    name: str  # slurm or gridengine, as in the settings

    async def queue(self, user: str | None = None) -> Queue:
        """Every job, or one user's, with those just ended. Its cost does not grow with polls."""

    async def job(self, job_id: str) -> Job | None:
        """One job in full; None if the scheduler says that it knows no such job."""

    async def end(self, job_id: str, user: str, *, abruptly: bool = False) -> None:
        """Cancel exactly that job or array task, if it is that user's. Read the state back.

        `abruptly`: with no SIGTERM, which would start a save that is then cut short.
        """
