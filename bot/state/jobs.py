"""What the schedulers last said. It is never stored: the first poll brings it back."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from collectors.events import JobsEvent, JobState


@dataclass(frozen=True)
class JobInfo:
    id: str
    name: str
    user: str
    state: JobState
    is_over: bool
    started: float | None
    ends_by: float | None
    gpus: dict[str, int | None]
    shares_gpus: bool
    logs: tuple[str, ...]


@dataclass
class Queue:
    """One cluster's jobs and nodes."""

    poller: str  # the node whose collector asks the scheduler
    time: float
    nodes: dict[str, str | None]  # and why each is out of service, if it is
    only_mine: bool = False  # other users' jobs are hidden
    answering: bool = True
    jobs: dict[str, JobInfo] = field(default_factory=dict)  # by id and by alias
    on_node: dict[str, list[JobInfo]] = field(default_factory=dict)  # those not over


class Queues:
    def __init__(self) -> None:
        self._by_poller: dict[str, Queue] = {}

    def note(self, event: JobsEvent) -> None:
        queue = Queue(event.node, event.time, event.nodes, event.only_mine)
        on_node = defaultdict(list)
        for job in event.jobs:
            info = JobInfo(
                *(job.id, job.name, job.user, job.state, job.is_over, job.started, job.ends_by),
                *(job.gpus, job.shares_gpus, tuple(job.logs)),
            )
            queue.jobs[job.id] = info
            for alias in job.aliases:
                queue.jobs.setdefault(alias, info)
            for node in job.gpus if not job.is_over else ():
                on_node[node].append(info)
        queue.on_node = dict(on_node)
        self._by_poller[event.node] = queue

    def note_silence(self, poller: str) -> None:
        """Its jobs are now unknown, which is not the same as gone."""
        if queue := self._by_poller.get(poller):
            queue.answering = False

    def forget(self, poller: str) -> None:
        self._by_poller.pop(poller, None)

    def __iter__(self) -> Iterator[Queue]:
        return iter(self._by_poller.values())

    def of_node(self, name: str) -> Queue | None:
        """The queue that hands out this node's GPUs."""
        return next((each for each in self if name in each.nodes or name in each.on_node), None)

    def find(self, job_id: str | None, node: str) -> tuple[Queue | None, JobInfo | None]:
        """A job that is seen from this node."""
        queue = job_id and (self.of_node(node) or self._by_poller.get(node))
        return (queue, queue.jobs.get(job_id or "")) if queue else (None, None)
