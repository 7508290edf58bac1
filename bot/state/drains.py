"""Drains: which nodes take no new work, and why.

A scheduler keeps its own drains, and its queue reports them. Only a node without a scheduler has
its drain stored here, in `Node.drain`. The functions that change it return what must be stored.
"""

from bot.state.cluster import Cluster
from bot.state.node import Drain, Node


def why_closed(cluster: Cluster, node: Node) -> str | None:
    """Return why the node takes no new work, or None if it does."""
    if node.drain:
        return f"drained by {node.drain.by}: {node.drain.reason}"
    queue = cluster.queues.of_node(node.name)
    return queue.why_closed(node.name) if queue else None


def mark_drained(node: Node, reason: str, by: str, now: float) -> list[Node]:
    """Keep the node's GPUs from counting as free."""
    node.drain = Drain(reason, by, now)
    return [node]


def mark_undrained(node: Node) -> list[Node]:
    """Let the node's GPUs count as free again."""
    node.drain = None
    return [node]


def note_scheduler_drain(cluster: Cluster, name: str) -> None:
    """Close a node that its scheduler has just drained, without waiting for the next poll."""
    if queue := cluster.queues.of_node(name):
        queue.closed_nodes = {name: "draining"} | queue.closed_nodes
