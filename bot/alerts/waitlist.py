"""Notifies the people on the waitlist (`/gpus notify`) when enough GPUs are free."""

from collections.abc import Iterator
from functools import cache
from operator import attrgetter

from bot.alerts.board import Board
from bot.state.availability import gpu_statuses, is_model
from bot.state.cluster import Cluster
from bot.state.node import GpuState, Node
from bot.text.cards import Card, Notice
from collectors.common.units import plural

_SEEN_FREE = attrgetter("seen_free")


def check_waitlist(
    board: Board, cluster: Cluster, now: float, *, free_for_s: float = 0.0
) -> Iterator[Notice | Board]:
    """Notify and remove each entry that one node can now satisfy, or that has expired.

    A GPU counts once it has been free for `free_for_s`, so not between two runs of a loop.
    """
    waitlist = board.wishes
    if not waitlist:
        return
    models = {each.model for each in waitlist}
    # The busy nodes are passed over once, however many models people wait for.
    nodes = [n for n in cluster.nodes.values() if not free_for_s or any(map(_SEEN_FREE, n.gpus))]
    most = {model: _most_free(cluster, nodes, model, now, free_for_s) for model in models}
    for entry in list(waitlist):
        node, gpus = most[entry.model]
        if len(gpus) >= entry.count:
            indexes = ",".join(str(gpu.index) for gpu in gpus)
            title = f"{plural(len(gpus), 'GPU')} free on {node}: {indexes} ({gpus[0].name})"
            line = "Nothing is reserved for you."
            if cluster.queues.of_node(node) is None:
                wanted = ",".join(str(gpu.index) for gpu in gpus[: entry.count])
                line += f" `claim {node} {wanted} 8h` tells others what you are taking."
            card = Card(title, "good", (line,))
        elif now >= entry.until:
            card = Card(f"Gave up waiting for {plural(entry.count, 'free GPU')} on one node")
        else:
            continue
        waitlist.remove(entry)
        yield Notice(f"wish-{entry.name}-{entry.until}", card, "direct", person=entry.person)
        yield board


def _most_free(
    cluster: Cluster, nodes: list[Node], model: str, now: float, for_s: float
) -> tuple[str, list[GpuState]]:
    """Return the first of the nodes with the most free GPUs of the model, and those GPUs."""
    matches = cache(lambda name: is_model(name, model))
    best: tuple[str, list[GpuState]] = "", []
    for node in nodes:
        if len(node.gpus) <= len(best[1]) or not any(matches(gpu.name) for gpu in node.gpus):
            continue
        states = zip(node.gpus, gpu_statuses(cluster, node, now), strict=True)
        free = [gpu for gpu, state in states if state == "free" and matches(gpu.name)]
        free = [gpu for gpu in free if node.free_for_s(gpu) >= for_s]
        if len(free) > len(best[1]):
            best = node.name, free
    return best
