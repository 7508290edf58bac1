"""Whether the bot is doing its job: collecting, judging, storing and delivering."""

import asyncio
from contextlib import suppress

from bot.bus import Bus
from bot.config import Config
from bot.state.node import Node
from bot.store.messages import Messages
from collectors.gpus.source import GpuSource, Sample
from collectors.units import MINUTE, format_duration

CHECKS = ("engine", "state", "collector", "nodes", "delivery", "socket")
PATIENCE_S = MINUTE

_STUCK_S = 30.0
_LOOK_S = 2.0
# With Socket Mode turned off, Slack lets each connection in and drops it at once.
_STEADY_SOCKET_S = 5.0
_DRIVER_FAULTS = {
    "hung": "The NVIDIA driver on the bot's machine is hung.",
    "mismatch": "The NVIDIA driver on the bot's machine does not match its library.",
    "blind": "The GPUs on the bot's machine cannot be read.",
}


class _Sampler:
    """A `GpuSource` that remembers its last sample. A poll that hangs anywhere starts no other."""

    def __init__(self, source: GpuSource, bus: Bus) -> None:
        self._source, self._clock = source, bus.clock
        self.sampled_at, self.driver = self._clock(), "absent"

    async def sample(self) -> Sample:
        sample = await self._source.sample()
        self.sampled_at, self.driver = self._clock(), sample.health.state
        return sample

    async def close(self) -> None:
        await self._source.close()


class Health:
    """Every wait is counted from start-up, so a bot that has just started is healthy."""

    def __init__(self, config: Config, bus: Bus, messages: Messages) -> None:
        self._config, self._bus, self._messages = config, bus, messages
        self._sampler: _Sampler | None = None
        self._waiting_since: dict[str, float] = {}
        self._socket_down_at: float | None = None
        self._socket_up_at: float | None = None

    def watched(self, source: GpuSource) -> GpuSource:
        """The source for the bot's own collector to use."""
        self._sampler = _Sampler(source, self._bus)
        return self._sampler

    def note_socket(self, connected: bool) -> None:
        """A bot that takes commands from Slack begins by saying that it is not connected."""
        if self._socket_down_at is None or self._socket_is_steady():
            self._socket_down_at = self._bus.clock()
        self._socket_up_at = self._bus.clock() if connected else None

    async def run(self) -> None:
        """Times each message's wait. The store's own time moves with every edit."""
        while True:
            with suppress(Exception):  # the bus reports a failing store
                now, since = self._bus.clock(), self._waiting_since
                self._waiting_since = {key: since.get(key, now) for key in self._messages.unsent()}
            await asyncio.sleep(_LOOK_S)

    @property
    def undelivered(self) -> int:
        return len(self._waiting_since)

    @property
    def longest_wait_s(self) -> float:
        now = self._bus.clock()
        return now - min(self._waiting_since.values(), default=now)

    def is_reporting(self, node: Node) -> bool:
        limit_s = max(self._config.rules.node_down.after, 3 * (node.interval_s or 0))
        return self._bus.engine.now - node.heard_at < limit_s

    def problems(self) -> dict[str, str]:
        """Reasons by check. Anyone may read them, so they name no user, run or node."""
        reasons = (
            *(self._engine(), self._state(), self._collector()),
            *(self._nodes(), self._delivery(), self._socket()),
        )
        return {check: reason for check, reason in zip(CHECKS, reasons, strict=True) if reason}

    def _engine(self) -> str | None:
        if (still_s := self._bus.clock() - self._bus.engine.now) < _STUCK_S:
            return None
        return f"The engine has stood still for {format_duration(still_s)}."

    def _state(self) -> str | None:
        failed = self._bus.store_failed or self._bus.store.is_in_trouble
        return "The state folder cannot be written." if failed else None

    def _collector(self) -> str | None:
        if self._sampler is None:
            return None
        settings, age_s = self._config.collector, self._bus.clock() - self._sampler.sampled_at
        if age_s > max(PATIENCE_S, 3 * settings.interval + settings.driver_timeout):
            return f"The bot's own collector has taken no sample for {format_duration(age_s)}."
        return _DRIVER_FAULTS.get(self._sampler.driver)

    def _nodes(self) -> str | None:
        # A head node always hears itself, which says nothing of the nodes that it is there for.
        has_no_gpus = self._sampler is not None and self._sampler.driver == "absent"
        head = self._config.collector.node if has_no_gpus else None
        nodes = [node for node in self._bus.engine.cluster.nodes.values() if node.name != head]
        if not nodes or any(map(self.is_reporting, nodes)):
            return None
        return f"No node is reporting, out of {len(nodes):,}."

    def _delivery(self) -> str | None:
        if (wait_s := self.longest_wait_s) <= PATIENCE_S:
            return None
        return f"Messages have waited undelivered for {format_duration(wait_s)}."

    def _socket(self) -> str | None:
        if self._socket_down_at is None or self._socket_is_steady():
            return None
        if (down_s := self._bus.clock() - self._socket_down_at) <= PATIENCE_S:
            return None
        return f"The Socket Mode connection to Slack has been down for {format_duration(down_s)}."

    def _socket_is_steady(self) -> bool:
        up_at = self._socket_up_at
        return up_at is not None and self._bus.clock() - up_at >= _STEADY_SOCKET_S
