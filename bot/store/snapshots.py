"""Stores the cluster a few nodes at a time, so that a large one never blocks the event loop."""

from bot.state.cluster import Cluster
from bot.store.records import Store
from collectors.common.units import HOUR

_ROUND_S = 30.0
_NODES_AT_ONCE = 32
# This caps the rate of writes. Above about 1,024 nodes, a round takes longer than `_ROUND_S`.
_BETWEEN_PARTS_S = 0.9
# A crash loses what was learnt since the last round. From about 6,400 nodes, parts follow each
# other sooner, so that a round takes no longer than this.
_MAX_ROUND_S = 180.0


class Snapshots:
    """The schedule that stores every node and its runs once per round, in small parts."""

    def __init__(self, store: Store, cluster: Cluster, now: float) -> None:
        self._store, self._cluster = store, cluster
        self._waiting: list[str] = []  # the nodes that this round has not reached
        self._round_at = self.due_at = now + _ROUND_S
        self._expire_at = now

    def store_part(self, now: float) -> None:
        """Store the next few nodes. Call this from `due_at` on; a failed part is retried."""
        parts = max(1, len(self._cluster.nodes) / _NODES_AT_ONCE)
        self.due_at = now + min(_BETWEEN_PARTS_S, _MAX_ROUND_S / parts)
        if not self._waiting:
            self._store.prune(self._cluster)
            if now >= self._expire_at:
                self._store.expire(now)
                self._expire_at = now + HOUR
            self._waiting, self._round_at = list(self._cluster.nodes), now + _ROUND_S
        self._store.save_nodes(self._cluster, set(self._waiting[:_NODES_AT_ONCE]))
        del self._waiting[:_NODES_AT_ONCE]
        if not self._waiting:
            self.due_at = max(self.due_at, self._round_at)

    def store_all(self, now: float) -> None:
        """Store everything at shutdown, starting with the nodes that were stored longest ago."""
        nodes = self._cluster.nodes
        names = dict.fromkeys([*(name for name in self._waiting if name in nodes), *nodes])
        self._store.save_all(self._cluster, list(names), now)
