"""Decides which GPUs are free."""

import re
from functools import cache
from operator import attrgetter
from typing import Literal

from bot.state.cluster import Cluster
from bot.state.drains import why_closed
from bot.state.jobs import Queue
from bot.state.node import GpuState, Node

# "held": memory is in use that no live process owns. "lost": the driver cannot reach the GPU.
# "faulty": it is unfit for new work. "granted": it is unused, but a job has been given it.
# "closed": it is unused, but its node takes no jobs. "claimed": it is unused, but claimed.
Status = Literal[
    "free", "busy", "held", "lost", "unknown", "faulty", "granted", "closed", "claimed"
]
# What a scheduler grants: a GPU's index and None, or its index and the id of one of its MIG slices.
Unit = tuple[int, int | None]

_SEEN_FREE = attrgetter("seen_free")


def status(node: Node, gpu: GpuState, now: float, instance: int | None = None) -> Status:
    """Return the status of a GPU, or of its MIG slice `instance`, without regard to schedulers."""
    return _status(gpu, node.is_current(now), instance)


def _status(gpu: GpuState, is_current: bool, instance: int | None = None) -> Status:
    # `is_faulty` takes three calls, which adds up over 100,000 GPUs. A GPU with none of these signs
    # cannot be faulty.
    has_signs = (
        gpu.lost
        or gpu.retired
        or gpu.recovery_action
        or gpu.reset_required
        or gpu.fatal_xids
        or gpu.remap == "failed"
        or gpu.ecc_rose_s is not None
    )
    if has_signs and gpu.is_faulty:
        return "lost" if gpu.lost else "faulty"
    if not (gpu.occupants_known and is_current):
        return "unknown"
    if instance is None and gpu.occupants:  # the usual case, decided without a further call
        first = gpu.occupants[0]
        if not (first.graphics or first.gone or first.stray):
            return "busy"
    return gpu.occupancy(instance)


def own_statuses(node: Node, now: float) -> list[Status]:
    """Return `status` for each of the node's GPUs."""
    is_current = node.is_current(now)
    return [_status(gpu, is_current) for gpu in node.gpus]


def gpu_statuses(cluster: Cluster, node: Node, now: float) -> list[Status]:
    """Return the status of each of the node's GPUs, with its grants, closures and claims."""
    states = own_statuses(node, now)
    if "free" not in states or not (kept := withheld(cluster, node, now)):
        return states
    taken = {index: state for (index, _), state in kept.items()}
    return [
        taken.get(gpu.index, state) if state == "free" else state
        for gpu, state in zip(node.gpus, states, strict=True)
    ]


def withheld(cluster: Cluster, node: Node, now: float) -> dict[Unit, Status]:
    """Return the unused GPUs and MIG slices that a scheduler, a drain or a claim makes unavailable.

    Grants are counts, because a scheduler and the driver may number the devices differently. The
    lowest unused ones are taken to be the granted ones, as Slurm hands them out in that order.
    """
    queue = cluster.queues.of_node(node.name)
    granted = granted_on(queue, node) if queue else 0
    is_closed, is_current = why_closed(cluster, node), node.is_current(now)
    if not (granted or is_closed or node.claims):
        return {}
    unused: list[Unit] = []
    states: dict[Unit, Status] = {}
    for gpu in node.gpus:
        for instance in [each.id for each in gpu.slices] or (None,):
            state = _status(gpu, is_current, instance)
            if state == "free":
                unused.append((gpu.index, instance))
                if node.claims and node.claim_on(gpu):
                    states[gpu.index, instance] = "claimed"
            elif state not in ("lost", "faulty") or gpu.workers:
                granted -= 1  # a GPU that is in use is taken to be one of the granted ones
    if is_closed:
        states = dict.fromkeys(unused, "closed")
    states.update(dict.fromkeys(unused[: max(0, granted)], "granted"))
    return states


def granted_on(queue: Queue, node: Node) -> int:
    """Return how many of the node's GPUs and MIG slices the scheduler has given to jobs."""
    jobs = queue.on_node.get(node.name)
    return sum(job.gpus[node.name] or 0 for job in jobs) if jobs else 0


def is_model(name: str, model: str) -> bool:
    """Return whether a GPU's name contains every word of `model`. "A10" does not match "A100"."""
    return all(re.search(_word_pattern(word), name.casefold()) for word in model.casefold().split())


def _word_pattern(word: str) -> str:
    """Return a regex for the word that cannot match part of a longer number."""
    before = r"(?<!\d)" if word[0].isdigit() else ""
    after = r"(?!\d)" if word[-1].isdigit() else ""
    return before + re.escape(word) + after


def free_gpus(
    cluster: Cluster, now: float, model: str = "", *, for_s: float = 0.0
) -> dict[str, list[GpuState]]:
    """Return by node the free GPUs that nothing has used for at least `for_s` seconds."""
    found = {}
    matches_model = cache(lambda name: is_model(name, model))
    for node in cluster.nodes.values():
        # The waitlist asks every few seconds, so the busy nodes are passed over cheaply.
        if for_s and not any(map(_SEEN_FREE, node.gpus)):
            continue
        states = zip(node.gpus, gpu_statuses(cluster, node, now), strict=True)
        free = [gpu for gpu, state in states if state == "free" and matches_model(gpu.name)]
        if free := [gpu for gpu in free if node.free_for_s(gpu) >= for_s]:
            found[node.name] = free
    return found
