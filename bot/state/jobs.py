"""The schedulers' latest queues. They are never stored, because the first poll restores them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from collectors.common.units import DAY
from collectors.events import JobsEvent, JobState, RunError, WorkloadInfo

_MAX_CONTAINER_ERRORS = 10_000


@dataclass(frozen=True)
class JobInfo:
    """A job, as its scheduler last reported it."""

    id: str
    name: str
    user: str
    state: JobState
    is_over: bool
    started: float | None
    ends_by: float | None  # when its time limit expires
    gpus: dict[str, int | None]  # the number granted on each node, if known
    shares_gpus: bool  # it was granted a share of a GPU, as with shard or MPS
    logs: tuple[str, ...]
    restarts: int | None = None  # how many times it has been requeued, if known
    aliases: tuple[str, ...] = ()
    holds_gpus: bool = False  # it is known to have been granted a GPU, or a share of one
    workload: WorkloadInfo | None = None  # set only on Kubernetes


@dataclass
class Queue:
    """One scheduler's jobs and nodes at one time."""

    poller: str  # the node whose collector asks the scheduler
    time: float
    nodes: dict[str, str | None]  # for each node, why it is out of service, or None
    only_mine: bool = False  # other users' jobs are hidden
    answering: bool = True  # false once a later poll has failed
    jobs: dict[str, JobInfo] = field(default_factory=dict)  # by id and by alias
    on_node: dict[str, list[JobInfo]] = field(default_factory=dict)  # jobs that are not over
    # The nodes on which an ordinary job cannot start, each with its state. Unlike a node that is
    # out of service, such a node is still expected to report.
    closed_nodes: dict[str, str] = field(default_factory=dict)
    first_time: float = 0.0  # that of this poller's first queue since the bot started
    # By node and user: the time of the latest queue in which one of their grants had ended.
    released_at: dict[tuple[str, str], float] = field(default_factory=dict)

    def why_closed(self, node: str) -> str | None:
        """Return why the node takes no jobs, or None if it does."""
        return self.nodes.get(node) or self.closed_nodes.get(node)


class Queues:
    """The latest queue from each collector that polls a scheduler."""

    def __init__(self) -> None:
        self._by_poller: dict[str, Queue] = {}
        self._container_errors: dict[str, RunError | None] = {}  # by container id, oldest first

    def note_container_errors(self, errors: dict[str, RunError | None]) -> None:
        """Keep what a node has read in failed containers' logs, for the queues that follow."""
        self._container_errors |= errors
        while len(self._container_errors) > _MAX_CONTAINER_ERRORS:
            del self._container_errors[next(iter(self._container_errors))]

    def awaits_logs(self, job: JobInfo) -> bool:
        """Whether a container of the workload has failed, and no node has read its log yet."""
        stops = job.workload.stops if job.workload else ()
        return any(x.container and x.container not in self._container_errors for x in stops)

    def _with_errors(self, workload: WorkloadInfo | None) -> WorkloadInfo | None:
        if workload is None or not any(stop.container for stop in workload.stops):
            return workload
        stops = [
            stop.model_copy(update={"error": self._container_errors.get(stop.container or "")})
            for stop in workload.stops
        ]
        return workload.model_copy(update={"stops": stops})

    def note(self, event: JobsEvent) -> None:
        """Replace the queue of the collector that sent the event."""
        queue = Queue(event.node, event.time, event.nodes, event.only_mine)
        queue.closed_nodes = event.closed_nodes
        on_node = defaultdict(list)
        for job in event.jobs:
            info = JobInfo(
                job.id,
                job.name,
                job.user,
                job.state,
                job.is_over,
                job.started,
                job.ends_by,
                job.gpus,
                job.shares_gpus,
                tuple(job.logs),
                job.restarts,
                tuple(job.aliases),
                job.holds_gpus,
                self._with_errors(job.workload),
            )
            queue.jobs[job.id] = info
            for alias in job.aliases:
                queue.jobs.setdefault(alias, info)
            if not job.is_over:
                for node in job.gpus:
                    on_node[node].append(info)
        queue.on_node = dict(on_node)
        before = self._by_poller.get(event.node)
        queue.first_time = before.first_time if before else queue.time
        queue.released_at = _release_times(before, queue) if before else {}
        self._by_poller[event.node] = queue

    def note_silence(self, poller: str) -> None:
        """Record that the scheduler is not answering. Its jobs become unknown, not ended."""
        if queue := self._by_poller.get(poller):
            queue.answering = False

    def forget(self, poller: str) -> None:
        self._by_poller.pop(poller, None)

    def __iter__(self) -> Iterator[Queue]:
        return iter(self._by_poller.values())

    def of_poller(self, name: str) -> Queue | None:
        """Return the queue that this node's collector last reported."""
        return self._by_poller.get(name)

    def of_node(self, name: str) -> Queue | None:
        """Return the queue of the scheduler that allocates this node's GPUs."""
        return next((q for q in self if name in q.nodes or name in q.on_node), None)

    def find(self, job_id: str | None, node: str) -> tuple[Queue | None, JobInfo | None]:
        """Look up a job id seen on this node, and return the queue and the job, if known."""
        if not job_id:
            return None, None
        queue = self.of_node(node) or self._by_poller.get(node)
        return (queue, queue.jobs.get(job_id)) if queue else (None, None)


def _release_times(before: Queue, queue: Queue) -> dict[tuple[str, str], float]:
    """Return `released_at` for a queue that follows another. An entry is kept for a day."""
    times = {key: at for key, at in before.released_at.items() if queue.time - at < DAY}
    for node, jobs in before.on_node.items():
        for old in jobs:
            new = queue.jobs.get(old.id)
            grant = (old.user, old.gpus[node])
            if new is None or new.is_over or (new.user, new.gpus.get(node, 0)) != grant:
                times[node, old.user] = queue.time
    return times
