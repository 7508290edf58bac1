"""Tracks which collector speaks for each node, and sends requests to it."""

import asyncio

from bot.cancel.machine import REQUEST_LIFE_S
from bot.clock import Clock
from bot.ingest.admission import node_limit_error, note_collector
from bot.state.cluster import Cluster
from collectors.link.base import Ask
from collectors.link.peer import name_conflict
from collectors.requests import Answer, Request


class CollectorRegistry:
    """The collectors that are connected now, over any link."""

    def __init__(self, cluster: Cluster, clock: Clock) -> None:
        self._cluster, self._clock = cluster, clock
        self.connected: dict[str, Ask] = {}  # by node: the function that sends it a request

    def attach(self, node: str, ask: Ask | None) -> None:
        """Register a node's collector. With no `ask`, register the node as read through SSH."""
        if ask:
            note_collector(self._cluster, node, self._clock())
            self.connected[node] = ask
        if node not in self._cluster.settings.ignore_nodes:
            self._cluster.node(node, self._clock()).source = "collector" if ask else "ssh"

    def detach(self, node: str) -> None:
        self.connected.pop(node, None)

    def has_collector(self, node: str) -> bool:
        """Whether the node has, or once had, a collector. If so, no publisher may report on it."""
        known = self._cluster.nodes.get(node)
        return node in self.connected or (known is not None and known.source != "publisher")

    def refusal_reason(self, node: str) -> str | None:
        """Why a new collector may not use this node name, or None if it may."""
        known = self._cluster.nodes.get(node)
        source = known.source if known else None
        conflict = name_conflict(node, attached=node in self.connected, source=source)
        return conflict or node_limit_error(node, self._cluster)

    async def ask(self, node: str, request: Request) -> Answer:
        """Send a request. A missing or silent collector gives an answer with a `failure`."""
        if (collector := self.connected.get(node)) is None:
            return Answer(id=request.id, failure="no collector is connected")
        try:
            async with asyncio.timeout(REQUEST_LIFE_S):
                return await collector(request)
        except TimeoutError:
            return Answer(id=request.id, failure="no answer")
