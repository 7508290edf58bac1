"""Connects the configured receivers to the bus, and runs their senders."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from bot.alerts.alert import AlertChange
from bot.bus import Bus
from bot.receivers.choose import choose_client
from bot.receivers.routing import Route
from bot.receivers.sender import ReceiverState, Sender

log = logging.getLogger(__name__)

_TICK_S = 0.5
_LOOK_EVERY_S = 0.05  # how often a stopping bot looks whether the queues are empty


class Receivers:
    """All the `[[receivers]]`. Building it raises `ConfigError` if one cannot be used."""

    def __init__(self, bus: Bus, is_held: Callable[[str], bool]) -> None:
        self._clock, self._store = bus.clock, bus.store
        deliveries, configured = bus.store.deliveries, bus.engine.config.receivers
        self._clients = [choose_client(each) for each in configured]
        self._routes = [Route(each, bus.engine, deliveries) for each in configured]
        self._senders = [
            Sender(each.name, client, deliveries, bus.clock, is_held)
            for each, client in zip(configured, self._clients, strict=True)
        ]
        self._has_logged_failure = False

    def states(self) -> list[ReceiverState]:
        return [sender.state for sender in self._senders]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Queue and deliver alerts until the block ends."""
        if not self._routes:
            yield
            return
        with self._store.deliveries.transaction():
            for route in self._routes:
                route.catch_up(self._clock())
        self._store.on_alert_change = self._note
        async with AsyncExitStack() as stack:
            for client in self._clients:
                stack.push_async_callback(client.close)
            loops = [self._fire_due_alerts, *(sender.run for sender in self._senders)]
            tasks = [asyncio.create_task(loop()) for loop in loops]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def drain(self) -> None:
        """Wait until every receiver has all that is queued for it, or is failing."""
        while any(state.undelivered and not state.failure for state in self.states()):
            await asyncio.sleep(_LOOK_EVERY_S)

    def _note(self, change: AlertChange, now: float) -> None:
        for route in self._routes:
            route.note(change, now)
        self._wake()

    def _wake(self) -> None:
        # The senders run on the same thread, and so not before the open transaction has ended.
        for sender in self._senders:
            sender.wake()

    async def _fire_due_alerts(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            try:
                now = self._clock()
                if due := [(route, alert) for route in self._routes for alert in route.due(now)]:
                    with self._store.deliveries.transaction():
                        for route, alert in due:
                            route.fire(alert, now)
                    self._wake()
            except Exception:
                if not self._has_logged_failure:
                    log.exception("Could not queue alerts for receivers. The bot will keep trying.")
                self._has_logged_failure = True
