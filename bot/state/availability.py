"""Which GPUs are free."""

import re
from functools import cache
from typing import Literal

from bot.state.cluster import Cluster
from bot.state.node import GpuState, Node

Status = Literal["free", "busy", "held", "lost", "unknown"]  # held: by memory with no live owner

# Drivers and desktops hold a little without any process being listed.
_UNOWNED_MIB = 1536


def status(node: Node, gpu: GpuState, now: float, instance: int | None = None) -> Status:
    """Of a GPU, or of one of its MIG slices."""
    if gpu.lost:
        return "lost"
    if not gpu.occupants_known or not node.is_current(now):
        return "unknown"
    listed_mib, gone, drawing = 0.0, False, False
    for seat in gpu.occupants:
        listed_mib += seat.mem_mib or 0
        if instance is None or seat.slice == instance:
            if not (seat.graphics or seat.gone or seat.stray):
                return "busy"
            gone |= seat.gone
            drawing |= seat.graphics and seat.mem_mib is None  # its share is then not listed
    unowned = instance is None and (gpu.mem_used_mib or 0) - listed_mib > _UNOWNED_MIB
    return "held" if gone or (unowned and not drawing) else "free"


def is_model(name: str, model: str) -> bool:
    """Each word is in the name, and cuts no number short: an A10 is no A100."""
    words = (
        r"(?<!\d)" * word[0].isdigit() + re.escape(word) + r"(?!\d)" * word[-1].isdigit()
        for word in model.casefold().split()
    )
    return all(re.search(word, name.casefold()) for word in words)


def free_gpus(cluster: Cluster, now: float, model: str = "") -> dict[str, list[GpuState]]:
    """By node. One that a scheduler has granted, or taken out of service, is not free."""
    found, fits = {}, cache(lambda name: is_model(name, model))
    for node in cluster.nodes.values():
        statuses = [(gpu, status(node, gpu, now)) for gpu in node.gpus]
        free = [gpu for gpu, state in statuses if state == "free"]
        if free and (queue := cluster.queues.of_node(node.name)):
            granted = sum(job.gpus[node.name] or 0 for job in queue.on_node.get(node.name, ()))
            free = [] if queue.nodes.get(node.name) else free[: max(0, len(node.gpus) - granted)]
        if free := [gpu for gpu in free if fits(gpu.name)]:
            found[node.name] = free
    return found
