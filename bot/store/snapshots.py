"""Storing the cluster a few nodes at a time, so that a large one never holds up the loop."""

from bot.state.cluster import Cluster
from bot.store.records import Store
from collectors.units import HOUR

_ROUND_S = 30.0
_NODES_AT_ONCE = 32
_BETWEEN_PARTS_S = 0.9  # a round of over 1,024 nodes takes longer, so the writes do not grow


class Snapshots:
    def __init__(self, store: Store, cluster: Cluster, now: float) -> None:
        self._store, self._cluster = store, cluster
        self._waiting: list[str] = []  # the nodes that this round has not reached
        self._round_at = self.due_at = now + _ROUND_S
        self._expire_at = now

    def store_part(self, now: float) -> None:
        """Call it from `due_at` on. A part that fails is tried again."""
        self.due_at = now + _BETWEEN_PARTS_S
        if not self._waiting:
            self._store.tidy(self._cluster)
            if now >= self._expire_at:
                self._store.expire(now)
                self._expire_at = now + HOUR
            self._waiting, self._round_at = list(self._cluster.nodes), now + _ROUND_S
        self._store.save_nodes(self._cluster, set(self._waiting[:_NODES_AT_ONCE]))
        del self._waiting[:_NODES_AT_ONCE]
        if not self._waiting:
            self.due_at = max(self.due_at, self._round_at)
