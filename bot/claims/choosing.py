"""Chooses the GPUs for someone who asks for a number of them."""

from bot.state.cluster import Cluster
from bot.state.node import GpuState, Node


def choose(
    cluster: Cluster, offered: dict[str, list[GpuState]], count: int, free_for_s: float, near: str
) -> tuple[Node, list[GpuState]] | None:
    """Return `count` of the `offered` GPUs, on one node that no scheduler allocates, or None.

    GPUs that have been free for `free_for_s` come first, since the others may be between two runs
    of a loop. Then comes the node `near`, and then the fullest node, which leaves the emptier ones
    for larger claims.
    """

    def is_second_best(node: Node, gpu: GpuState) -> bool:
        return node.free_for_s(gpu) < free_for_s or bool(gpu.slices)

    choices = []
    for name, free in offered.items():
        node = cluster.nodes[name]
        if len(free) >= count and cluster.queues.of_node(name) is None:
            gpus = sorted(free, key=lambda gpu: is_second_best(node, gpu))[:count]
            second_best = sum(is_second_best(node, gpu) for gpu in gpus)
            choices.append(((second_best, name != near, len(free), name), node, gpus))
    return min(choices, key=lambda choice: choice[0])[1:] if choices else None
