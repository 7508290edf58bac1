"""The interface through which the HTTP and NATS listeners hand over collectors and events."""

from collections.abc import Iterable
from typing import Protocol

from bot.clock import Clock
from bot.engine import Change, Engine
from collectors.events import Event
from collectors.link.base import Ask


class EventSink(Protocol):
    """The part of `Bus` that a listener may use. `CollectorRegistry` explains the node methods."""

    @property
    def engine(self) -> Engine: ...

    @property
    def clock(self) -> Clock: ...

    async def publish(self, event: Event) -> None:
        """Queue an event for the engine. Waits while the queue is full."""

    def commit(self, changes: Iterable[Change]) -> None:
        """Store these now, such as runs whose events are about to be acknowledged."""

    def attach(self, node: str, ask: Ask | None) -> None: ...

    def detach(self, node: str) -> None: ...

    def has_collector(self, node: str) -> bool: ...

    def refusal_reason(self, node: str) -> str | None: ...
