"""The statuses of all GPUs, fast enough for a command in a cluster of 100,000 GPUs.

Looking at each GPU would block the event loop for up to a fifth of a second. In a large cluster the
bus therefore notes a node's statuses whenever an event or a command changes the node. What changes
without that (the age of its readings, and its scheduler's queue) is checked at each call. If
another node's event ends a part on this node, that may show only at this node's next event.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

from bot.state.availability import Status, gpu_statuses, granted_on, own_statuses
from bot.state.cluster import Cluster
from bot.state.node import Node

_MIN_NODES = 1000  # a smaller cluster is always looked at afresh

# By node, its GPUs' statuses while its readings are current, without grants, closures and claims.
_NOTED: WeakKeyDictionary[Cluster, dict[str, tuple[Status, ...]]] = WeakKeyDictionary()


def note_statuses(cluster: Cluster, names: Iterable[str], now: float) -> None:
    """Note the statuses of these nodes, which have just changed."""
    if len(cluster.nodes) < _MIN_NODES:
        _NOTED.pop(cluster, None)
        return
    noted = _NOTED.setdefault(cluster, {})
    if len(noted) > len(cluster.nodes):
        for name in noted.keys() - cluster.nodes.keys():
            del noted[name]
    for name in names:
        noted.pop(name, None)
        if (node := cluster.nodes.get(name)) and node.is_current(now):
            states = tuple(own_statuses(node, now))
            if "free" not in states or _has_simple_grants(node, states):
                noted[name] = states


def _has_simple_grants(node: Node, states: Sequence[Status]) -> bool:
    """Whether each of the node's GPUs that is not free counts as one grant in use."""
    return not ("lost" in states or "faulty" in states or any(gpu.slices for gpu in node.gpus))


def all_statuses(cluster: Cluster, now: float) -> dict[str, Sequence[Status]]:
    """Return `gpu_statuses` by node. The engine must not call this: its turn is not noted yet."""
    noted, found = _NOTED.get(cluster, {}), dict[str, Sequence[Status]]()
    for name, node in cluster.nodes.items():
        states = noted.get(name)
        if not (states and len(states) == len(node.gpus) and node.is_current(now)) or node.claims:
            found[name] = gpu_statuses(cluster, node, now)
        elif "free" not in states:
            found[name] = states
        elif queue := cluster.queues.of_node(name):
            is_closed = bool(node.drain or queue.why_closed(name))
            found[name] = _with_grants(states, granted_on(queue, node), is_closed)
        else:
            found[name] = _with_grants(states, 0, bool(node.drain))
    return found


@lru_cache(maxsize=1024)
def _with_grants(states: tuple[Status, ...], granted: int, is_closed: bool) -> tuple[Status, ...]:
    """Apply a scheduler's grants and a closure as `withheld` does, to a node that can be noted."""
    free = [position for position, state in enumerate(states) if state == "free"]
    unused = max(0, granted - (len(states) - len(free)))
    kept: dict[int, Status] = dict.fromkeys(free, "closed") if is_closed else {}
    kept.update(dict.fromkeys(free[:unused], "granted"))
    return tuple(kept.get(position, state) for position, state in enumerate(states))
