"""Works out which collectors and job a cancel involves, and which modes can be offered."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath

from bot.cancel.record import JobEnding, Mode, Target
from bot.state.cluster import Cluster
from bot.state.joining import is_published
from bot.state.pod_endings import are_namesakes
from bot.state.run import Run

LABELS: dict[Mode, str] = {
    "save": "Save and cancel",
    "next_checkpoint": "Cancel after next checkpoint",
    "now": "Cancel now",
}


def targets(run: Run, cluster: Cluster) -> list[Target]:
    """A target for each live part of the run whose node has a collector."""
    parts = (part for part in run.live_parts if cluster.nodes[part.node].source == "collector")
    return [Target(part.node, part.id, has_processes=not part.from_afar) for part in parts]


def can_signal_all_ranks(run: Run, cluster: Cluster) -> bool:
    """Whether collectors can signal all of the run's processes."""
    signallable = sum(each.has_processes for each in targets(run, cluster))
    return signallable == len(run.live_parts) and not unwatched_nodes(run, cluster)


def other_nodes(run: Run, cluster: Cluster) -> list[str]:
    """The GPU nodes of the run's job on which no part of the run has been seen."""
    _, job = cluster.queues.find(run.job, run.parts[0].node)
    seen = set(run.nodes)
    # If the collectors do not use the scheduler's node names, the two lists cannot be compared.
    if job is None or not job.gpus.keys() >= seen:
        return []
    return [name for name, gpus in job.gpus.items() if gpus != 0 and name not in seen]


def unwatched_nodes(run: Run, cluster: Cluster) -> list[str]:
    """The `other_nodes` that have no collector and are not read through SSH. Ranks may be there."""
    nodes = {name: cluster.nodes.get(name) for name in other_nodes(run, cluster)}
    return [name for name, node in nodes.items() if node is None or node.source == "publisher"]


def collector_nodes(run: Run, cluster: Cluster) -> list[str]:
    """The nodes whose collectors must be connected before any part of the run is stopped."""
    others = (cluster.nodes.get(name) for name in other_nodes(run, cluster))
    names = [node.name for node in others if node and node.source == "collector"]
    return [*(each.node for each in targets(run, cluster)), *names]


def others_dirs(cluster: Cluster, target: Target) -> list[str]:
    """The folders, inside the target's own, where the owner's runs on other nodes save.

    The target's collector cannot see those runs, and could take their checkpoints for its own.
    """
    return OthersFolders(cluster)(target)


class OthersFolders:
    """`others_dirs` for one round of requests. It reads the owner's runs once for all targets."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By a run's id: the folders of its owner's other runs, sorted, each with its node.
        self._theirs: dict[str, list[tuple[tuple[str, ...], str, str]]] = {}

    def __call__(self, target: Target) -> list[str]:
        if (run := self._cluster.run_of(target.part)) is None:
            return []
        if run.id not in self._theirs:
            self._theirs[run.id] = sorted(self._folders_beside(run))
        theirs, found = self._theirs[run.id], set()
        for own in (path for part in run.summary.with_id(target.part) for path in part.output_dirs):
            names = _names_in(own)
            for position in range(bisect_left(theirs, (names,)), len(theirs)):
                inner, folder, node = theirs[position]
                if inner[: len(names)] != names:
                    break
                if node != target.node:
                    found.add(folder)
        return sorted(found)

    def _folders_beside(self, run: Run) -> Iterator[tuple[tuple[str, ...], str, str]]:
        runs = (each for each in self._cluster.runs.values() if each.user == run.user)
        others = (each for each in runs if each.ended_at is None and each is not run)
        nodes_by_folder: dict[str, set[str]] = defaultdict(set)
        for part in (part for each in others for part in each.parts):
            for folder in part.output_dirs:
                nodes_by_folder[folder].add(part.node)
        for folder, nodes in nodes_by_folder.items():
            # Two nodes stand for any number, because one of them is not the target's.
            yield from ((_names_in(folder), folder, node) for node in islice(nodes, 2))


def _names_in(folder: str) -> tuple[str, ...]:
    path = PurePath(folder)
    return path.parts if path.is_absolute() else (".", *path.parts)


def siblings(run: Run, cluster: Cluster) -> list[Run]:
    """The other runs in the run's job. Ending the job would stop them too."""
    others = (other for other in cluster.in_job(run.user, run.job) if other is not run)
    return [other for other in others if not are_namesakes(run, other)]


def dependants(run: Run, cluster: Cluster) -> list[Run]:
    """The other runs that would die with this one, such as a notebook's child training."""
    own = {part.id for part in run.parts}
    nearby = {each.id: each for name in run.nodes for each in cluster.runs_on(cluster.nodes[name])}
    return [
        other
        for other in nearby.values()
        if other is not run and any(own.intersection(part.depends_on) for part in other.live_parts)
    ]


def overwritten_checkpoint(run: Run) -> str | None:
    """The path of the run's checkpoint, if it keeps no other and saves over this one."""
    saves = [save for save in run.training.main_saves if save.at >= run.started]
    if not saves:
        saves = run.training.main_saves[-1:]  # the one that it resumed from
    numbered = (save for save in saves if re.search(r"\d", PurePath(save.path).name))
    if not saves or any(save.earlier_at is None for save in numbered):
        return None
    return saves[-1].path


def job_ending(run: Run, cluster: Cluster) -> JobEnding | None:
    """How to end the run's job. None if it has no job, shares it, or no collector can end it."""
    if run.job is None or run.user is None or siblings(run, cluster):
        return None
    if is_published(run, cluster.nodes):  # a publisher may name anyone's job
        return None
    queue, _ = cluster.queues.find(run.job, run.parts[0].node)
    # If no collector polls the scheduler, one of the run's own nodes can still run scancel.
    node = queue.poller if queue else next((each.node for each in targets(run, cluster)), None)
    if node is None:
        return None
    abruptly = not can_signal_all_ranks(run, cluster)
    return JobEnding(run.job, Target(node, run.id), abruptly=abruptly, run_started=run.started)


def modes(run: Run, cluster: Cluster, *, stuck: bool) -> list[Mode]:
    """The modes that apply, the recommended one first. Empty if the run cannot be stopped."""
    reachable = can_signal_all_ranks(run, cluster)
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
    """When the run's next checkpoint is expected, from the interval between its saves so far."""
    save, gap_s = run.training.last_save, run.training.save_gap_s(run.started)
    return save.at + gap_s if save and gap_s else None
