"""Gives the parts of a Kubernetes workload the name, owner and settings of the workload itself.

A node's collector sees only pods, and a workload's labels and annotations do not reach its pods.
"""

from bot.state import joining
from bot.state.jobs import JobInfo, Queues
from bot.state.node import Node
from bot.state.pod_endings import is_in_workload
from bot.state.run import Run
from bot.state.run_registry import RunRegistry
from collectors.events import RunEvent, Tuning
from collectors.runs.local import read_tuning

_UNSET = Tuning()


class WorkloadParts:
    """Completes what collectors say of runs in pods, from the queue."""

    def __init__(self, registry: RunRegistry, nodes: dict[str, Node], queues: Queues) -> None:
        self._registry, self._nodes, self._queues = registry, nodes, queues
        # By part id: its latest description, as its collector sent it and as it was applied.
        self._described: dict[str, tuple[RunEvent, RunEvent]] = {}

    def completed(self, node: Node, event: RunEvent) -> RunEvent:
        """Return a `run` event as it is to be applied."""
        if "/" not in (event.job or "") or node.source != "collector":
            return event
        queue, job = self._queues.find(event.job, node.name)
        if job and job.workload:
            applied = _with_workload(event, job)
        elif queue is None and (run := self._registry.run_of(event.run)) and run.user:
            applied = event.model_copy(update={"user": run.user})  # the bot has just restarted
        else:
            applied = event
        self._described[event.run] = (event, applied)
        return applied

    def note_queue(self) -> None:
        """Describe again each live part whose workload has become known, or has changed."""
        changed = {}
        for key, (event, before) in list(self._described.items()):
            run, node = self._registry.run_of(key), self._nodes.get(event.node)
            if run is None or node is None or run.ended_at is not None:
                del self._described[key]
            elif (
                not self._is_settled(before) and (applied := self.completed(node, event)) != before
            ):
                self._registry.describe(node, applied)
                if joined := self._registry.run_of(key):
                    changed[joined.id] = joined
        for run in changed.values():
            # One part alone cannot give its run a setting, but all of them together can.
            events = [self._described.get(part.id, (None, None))[1] for part in run.live_parts]
            first = events[0] if events else None
            if first and all(each and each.tuning == first.tuning for each in events):
                joining.take_description(run, first)

    def _is_settled(self, applied: RunEvent) -> bool:
        """Whether the workload has plainly nothing to add. That is usual, and quick to check."""
        _, job = self._queues.find(applied.job, applied.node)
        if job is None or job.workload is None:
            return True
        return (job.user, job.id) == (applied.user, applied.job) and not job.workload.settings


def note_owner(node: Node, run: Run) -> None:
    """Count a workload's processes on the node's GPUs as its owner's, whoever its pods name."""
    for gpu in node.gpus if is_in_workload(run) else ():
        for occupant in gpu.occupants:
            if occupant.run == run.id:
                occupant.user = run.user


def tuning_of(job: JobInfo) -> Tuning:
    """Return the settings in a workload's annotations."""
    settings = job.workload.settings if job.workload else None
    return read_tuning(settings.get) if settings else _UNSET


def _with_workload(event: RunEvent, job: JobInfo) -> RunEvent:
    changes: dict[str, object] = {}
    if job.user != event.user:
        changes["user"] = job.user
    if event.name == event.job != job.id:
        changes["name"] = job.id
    if (tuning := tuning_of(job)) is not _UNSET:
        changes["tuning"] = event.tuning.model_copy(update=tuning.model_dump(exclude_defaults=True))
    return event.model_copy(update=changes) if changes else event
