"""Finds the nodes that have gone silent, so that each is evaluated once and not at every tick."""

from collections.abc import Callable

from bot.state.cluster import Cluster
from bot.state.node import Node

_MIN_CHECK_GAP_S = 1.0  # a check walks every node


class SilentNodes:
    """Tracks which nodes have sent nothing for `limit_s(node)`, which is at least `min_limit_s`."""

    def __init__(
        self, cluster: Cluster, limit_s: Callable[[Node], float], min_limit_s: float
    ) -> None:
        self._cluster, self._limit_s, self._min_limit_s = cluster, limit_s, min_limit_s
        self._reported: dict[str, float] = {}  # by node: its `heard_at` when it was reported
        self._service_states: list[dict[str, str | None]] = []
        self.next_check_at = 0.0  # no other node can become silent before this time

    def take_changed(self, now: float) -> dict[str, Node]:
        """Return the nodes that have become silent since the last call.

        If a scheduler has put a node in or out of service, all the silent nodes are returned.
        """
        service_states = [queue.nodes for queue in self._cluster.queues]
        if service_states != self._service_states:
            self._reported, self.next_check_at = {}, now
        self._service_states = service_states
        if now < self.next_check_at:
            return {}
        silent, next_at = {}, now + self._min_limit_s
        for node in self._cluster.nodes.values():
            if (left_s := self._limit_s(node) - (now - node.heard_at)) <= 0:
                silent[node.name] = node
            else:
                next_at = min(next_at, now + left_s)
        self.next_check_at = max(next_at, now + _MIN_CHECK_GAP_S)
        before = self._reported
        self._reported = {name: node.heard_at for name, node in silent.items()}
        return {name: node for name, node in silent.items() if before.get(name) != node.heard_at}
