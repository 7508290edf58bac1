"""How a run can be stopped, and which way is best."""

from pathlib import PurePath

from bot.cancel.record import JobEnding, Mode, Target
from bot.state.cluster import Cluster
from bot.state.run import Run

LABELS: dict[Mode, str] = {
    "save": "Save and cancel",
    "next_checkpoint": "Cancel after next checkpoint",
    "now": "Cancel now",
}


def targets(run: Run, cluster: Cluster) -> list[Target]:
    """The parts that a collector can be asked about."""
    parts = (part for part in run.live_parts if cluster.nodes[part.node].source == "collector")
    return [Target(part.node, part.id, has_processes=not part.from_afar) for part in parts]


def within_reach(run: Run, cluster: Cluster) -> bool:
    """Whether collectors can signal all of its processes."""
    near = sum(each.has_processes for each in targets(run, cluster))
    return near == len(run.live_parts) and not unwatched_nodes(run, cluster)


def other_nodes(run: Run, cluster: Cluster) -> list[str]:
    """Its job's GPU nodes on which none of it is seen. That proves nothing unless they report."""
    _, job = cluster.queues.find(run.job, run.parts[0].node)
    seen = set(run.nodes)
    # A site's collectors may not go by the scheduler's names.
    if job is None or not job.gpus.keys() >= seen:
        return []
    return [name for name, gpus in job.gpus.items() if gpus != 0 and name not in seen]


def unwatched_nodes(run: Run, cluster: Cluster) -> list[str]:
    """Those of `other_nodes` that have no collector, and are not read through ssh."""
    nodes = {name: cluster.nodes.get(name) for name in other_nodes(run, cluster)}
    return [name for name, node in nodes.items() if node is None or node.source == "publisher"]


def collector_nodes(run: Run, cluster: Cluster) -> list[str]:
    """Those that must be in touch before any of it is stopped."""
    others = (cluster.nodes.get(name) for name in other_nodes(run, cluster))
    names = [node.name for node in others if node and node.source == "collector"]
    return [*(each.node for each in targets(run, cluster)), *names]


def others_dirs(cluster: Cluster, target: Target) -> list[str]:
    """Where its owner's runs on other nodes save, within its folders. Its node cannot know."""
    if (run := cluster.run_of(target.part)) is None:
        return []
    ours = [folder for part in run.parts if part.id == target.part for folder in part.output_dirs]
    live = (each for each in cluster.runs.values() if each.ended_at is None and each is not run)
    parts = (part for each in live if each.user == run.user for part in each.parts)
    theirs = {folder for part in parts if part.node != target.node for folder in part.output_dirs}
    return sorted(each for each in theirs if any(map(PurePath(each).is_relative_to, ours)))


def siblings(run: Run, cluster: Cluster) -> list[Run]:
    """Other trainings in its job, which ending the job would stop too."""
    return [other for other in cluster.in_job(run.user, run.job) if other is not run]


def job_ending(run: Run, cluster: Cluster) -> JobEnding | None:
    if run.job is None or run.user is None or siblings(run, cluster):
        return None
    queue, _ = cluster.queues.find(run.job, run.parts[0].node)
    # With nobody polling, one of its own nodes can still run scancel.
    node = queue.poller if queue else next((each.node for each in targets(run, cluster)), None)
    if node is None:
        return None
    return JobEnding(run.job, Target(node, run.id), abruptly=not within_reach(run, cluster))


def modes(run: Run, cluster: Cluster, *, stuck: bool) -> list[Mode]:
    """Those that apply, the recommended one first. None, if it cannot be stopped from here."""
    reachable = within_reach(run, cluster)
    if not reachable and job_ending(run, cluster) is None:
        return []
    offered: list[Mode] = []
    if not run.interactive and not run.model_server:
        if reachable and run.on_sigterm in ("saves", "unknown") and not run.suspended:
            offered.append("save")
        if targets(run, cluster):
            offered.insert(len(offered) if run.on_sigterm == "saves" else 0, "next_checkpoint")
    return ["now", *offered] if stuck or run.suspended else [*offered, "now"]


def next_save_at(run: Run) -> float | None:
    save, gap_s = run.training.last_save, run.training.save_gap_s(run.started)
    return save.at + gap_s if save and gap_s else None
