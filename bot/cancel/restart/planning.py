"""Works out, from the bot's state alone, whether a run can be restarted and what is in the way.

The run's collector and its scheduler have reasons of their own, and are asked afterwards.
"""

import re
from collections.abc import Container, Iterator

from bot.alerts.alert import run_key
from bot.alerts.lifecycle import Lifecycle
from bot.cancel import planning
from bot.cancel.record import Mode, Target
from bot.cancel.restart.record import Restart
from bot.rules.registry import RESTART_RULES
from bot.state.cluster import Cluster
from bot.state.drains import why_closed
from bot.state.node import GpuState, Node
from bot.state.pod_endings import is_in_workload
from bot.state.run import Run
from bot.text import phrases

LABELS: dict[Mode, str] = {"now": "Restart now", "save": "Save and restart"}

_LASTING_KINDS = {
    "cuda_oom": "it ran out of GPU memory",
    "host_oom": "it ran out of host memory",
    "disk_full": "its disk is full",
}
_LASTING_EXCEPTION = re.compile(
    r"\b(?:Syntax|Indentation|Tab|Import|ModuleNotFound|Memory|OutOfMemory)Error\b"
)


def new_restart(run: Run, alerts: Lifecycle) -> Restart:
    """The record with which a restart of this run begins."""
    answered = (alerts.get(rule, run_key(run.id)) for rule in RESTART_RULES)
    threads = (a.message for a in answered if a and a.audience == "channel" and not a.storm)
    return Restart(
        run_started=run.started,
        gpus=_gpu_keys(run),
        pids=[pid for part in run.parts for pid in part.pids],
        number=run.restarts + 1,
        without_save=restarts_without_save(run) + 1,
        start_up_s=run.rhythm.start_up_s,
        alert_thread=next(threads, None),
    )


def restarts_without_save(run: Run) -> int:
    """How many restarts in a row have led to this run, with no new checkpoint since the first."""
    save = run.training.last_save
    if save is None or save.at <= run.started:
        return run.restarts_without_save
    # A script that saves as it crashes may write the same step again each time.
    if save.step is not None and run.resumed_step is not None:
        is_further = save.step > run.resumed_step
    else:
        is_further = run.rhythm.advances > 1
    return 0 if is_further else run.restarts_without_save


def starter(run: Run) -> Target | None:
    """The collector that knows the run's command and checkpoints, if any does."""
    parts = (part for part in run.parts if part.has_collector)
    part = max(parts, key=lambda each: bool(each.output_dirs), default=None)
    return Target(part.node, part.id) if part else None


def can_save(run: Run, cluster: Cluster) -> bool:
    """Whether the run can be asked for a checkpoint before it is stopped."""
    return run.ended_at is None and "save" in planning.modes(run, cluster, stuck=False)


def refusal(run: Run, cluster: Cluster) -> str | None:
    """Why the run cannot be restarted, as a clause, or None."""
    if run.ended_at is not None and not run.ended_early:
        return "it has finished or was cancelled"
    if run.ended_at is not None and is_in_workload(run):
        return (
            "its pod has ended, and only Kubernetes can replace it. If the workload has no retries "
            "left, create it again"
        )
    if run.interactive:
        return "it is a notebook or a Python prompt, whose state cannot be brought back"
    if run.before_gpus:
        return "its job has not begun to train, so gpuward knows no checkpoint to resume from"
    if starter(run) is None:
        return "no collector sees its processes, so gpuward cannot tell whether it would resume"
    if others := planning.dependants(run, cluster):
        return f"that would also stop {others[0].title}, which it started"
    if run.job is not None:
        if others := planning.siblings(run, cluster):
            return f"its job also holds {others[0].title}, which a requeue would stop"
        return None if planning.job_ending(run, cluster) else "no collector can reach its scheduler"
    if len(run.nodes) > 1:
        return "it runs on several nodes with no scheduler, which would have to start them together"
    if len(run.parts) > 1:
        return "its ranks were started one by one, and no single command starts them all"
    return _unfit_gpu(_gpu_keys(run), cluster.nodes[run.nodes[0]], cluster)


def lasting_error(run: Run) -> str | None:
    """The run's error, as a clause, if a restart would only meet it again."""
    if run.error is None:
        return None
    if found := _LASTING_EXCEPTION.search(run.error.text):
        return _LASTING_KINDS.get(run.error.kind) or f"it raised {found[0]}"
    return _LASTING_KINDS.get(run.error.kind)


def gpu_obstacle(restart: Restart, node: Node, cluster: Cluster, now: float) -> str | None:
    """What keeps the run from having its GPUs back, as a clause, or None.

    A run that shared one of them before the old run ended is no obstacle.
    """
    if not node.is_current(now):
        return f"{node.name} is not reporting"
    for gpu in _gpus_of(restart.gpus, node):
        for occupant in gpu.occupants:
            other = cluster.runs.get(occupant.run or "")
            if set(occupant.pids) & set(restart.pids):
                return f"the driver still lists its old processes on {gpu.title}"
            if other and not occupant.stray and other.started > (restart.ended_at or now):
                return f"{gpu.title} is now in use by {phrases.whose(other)}"
    return _unfit_gpu(restart.gpus, node, cluster)


def faulty_nodes(run: Run, cluster: Cluster) -> list[str]:
    """The run's nodes on which one of its GPUs is lost or faulty."""
    keys = set(_gpu_keys(run))
    return [
        name
        for name in run.nodes
        if any(gpu.lost or gpu.is_faulty for gpu in _gpus_of(keys, cluster.nodes[name]))
    ]


def _gpu_keys(run: Run) -> list[str]:
    """The keys of the run's GPUs or, if it has left them, of those that it had."""
    return list(run.gpus or run.last_gpus)


def _unfit_gpu(keys: list[str], node: Node, cluster: Cluster) -> str | None:
    for gpu in _gpus_of(keys, node):
        if gpu.lost or gpu.is_faulty:
            return f"{gpu.title} of {node.name} is faulty, and the same command would use it again"
    if why := why_closed(cluster, node):
        return f"{node.name} takes no new work ({why})"
    return None


def _gpus_of(keys: Container[str], node: Node) -> Iterator[GpuState]:
    return (gpu for gpu in node.gpus if f"{node.name}/{gpu.uuid}" in keys)
