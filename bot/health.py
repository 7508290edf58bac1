"""The bot's checks on itself: whether it is collecting, evaluating, storing and delivering.

The results feed `/healthz`, `/metrics` and the outgoing heartbeat.
"""

import asyncio
from contextlib import suppress

from bot.bus import Bus
from bot.config import Config
from bot.receivers.sender import ReceiverState
from bot.receivers.service import Receivers
from bot.state.failing_sources import FailingSource, failing_sources, is_serious, summary
from bot.state.node import Node
from bot.store.messages import Messages
from collectors.common.units import MINUTE, format_duration
from collectors.gpus.source import GpuSource, Sample

CHECKS = ("engine", "state", "collector", "nodes", "delivery", "socket", "sources", "receivers")
GRACE_S = MINUTE  # how long sampling, delivery or Slack's socket may be down before a check fails

_MANY_LATE_NODES = 100  # in a smaller cluster, late events point to a node and not to the bot
_ENGINE_STUCK_S = 30.0
_OUTBOX_POLL_S = 2.0
_SOURCES_POLL_S = 10.0  # longer, since it looks at every node
# A connection to Slack counts as working only after it has lasted this long. With Socket Mode
# turned off, Slack accepts each connection and then drops it at once.
_STEADY_SOCKET_S = 5.0
_DRIVER_FAULTS = {
    "hung": "The NVIDIA driver on the bot's machine is hung.",
    "mismatch": "The NVIDIA driver on the bot's machine does not match its library.",
    "blind": "The GPUs on the bot's machine cannot be read.",
}


class _TrackedGpuSource:
    """A `GpuSource` wrapper that records the time and the driver's state at the latest sample.

    The collector starts no poll until the previous one has finished. So an old `sampled_at` reveals
    a hang anywhere in the poll, not only in the driver.
    """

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
    """Runs the checks in `CHECKS` on demand.

    No wait is counted from before start-up, so a bot that has just started is healthy.
    """

    def __init__(
        self, config: Config, bus: Bus, messages: Messages, receivers: Receivers | None = None
    ) -> None:
        self._config, self._bus, self._messages = config, bus, messages
        self._receivers = receivers
        self._gpu_source: _TrackedGpuSource | None = None
        self._waiting_since: dict[str, float] = {}  # by the key of each undelivered message
        self._socket_down_at: float | None = None  # None if the bot does not use Socket Mode
        self._socket_up_at: float | None = None  # None while disconnected
        self._serious_since: float | None = None  # when the failing sources became serious

    def track_gpu_source(self, source: GpuSource) -> GpuSource:
        """Wrap the GPU source of the bot's own collector, which must then use the wrapper."""
        self._gpu_source = _TrackedGpuSource(source, self._bus)
        return self._gpu_source

    def note_socket(self, connected: bool) -> None:
        """Record that the Socket Mode connection to Slack has opened or closed.

        The first call turns the `socket` check on, so a bot that takes commands from Slack calls
        this with False at start-up.
        """
        # A connection that drops before it is steady does not restart the outage's timer.
        if self._socket_down_at is None or self._socket_is_steady():
            self._socket_down_at = self._bus.clock()
        self._socket_up_at = self._bus.clock() if connected else None

    async def run(self) -> None:
        """Track how long messages have been undelivered and sources have failed, until cancelled.

        The store's own timestamp would not do, because every edit of a message resets it.
        """
        sources_at = 0.0
        while True:
            with suppress(Exception):  # the bus reports a failing store
                now, since = self._bus.clock(), self._waiting_since
                self._waiting_since = {key: since.get(key, now) for key in self._messages.unsent()}
            if self._bus.clock() >= sources_at:
                sources_at = self._bus.clock() + _SOURCES_POLL_S
                self._sources_problem()
            await asyncio.sleep(_OUTBOX_POLL_S)

    @property
    def undelivered(self) -> int:
        """The number of messages that are waiting to be sent."""
        return len(self._waiting_since)

    @property
    def longest_wait_s(self) -> float:
        """How long the oldest undelivered message has waited, or 0 if there is none."""
        now = self._bus.clock()
        return now - min(self._waiting_since.values(), default=now)

    def receiver_states(self) -> list[ReceiverState]:
        return self._receivers.states() if self._receivers else []

    def is_reporting(self, node: Node) -> bool:
        """Return whether the node has sent something recently enough not to count as down."""
        limit_s = max(self._config.rules.node_down.after, 3 * (node.interval_s or 0))
        return self._bus.engine.now - node.heard_at < limit_s

    def problems(self) -> dict[str, str]:
        """Return the reason for each failing check, by the check's name.

        `/healthz` serves the reasons without a token, so they name no user, run or node.
        """
        reasons = {
            "engine": self._engine_problem(),
            "state": self._state_problem(),
            "collector": self._collector_problem(),
            "nodes": self._nodes_problem(),
            "delivery": self._delivery_problem(),
            "socket": self._socket_problem(),
            "sources": self._sources_problem(),
            "receivers": self._receivers_problem(),
        }
        return {check: reason for check, reason in reasons.items() if reason}

    def warnings(self) -> dict[str, str]:
        """Return what is wrong but fails no check, in the same form as `problems`."""
        failing = self.failing_sources()
        found = {"sources": summary(failing)} if failing and not self._sources_problem() else {}
        if self._bus.store.archive.problem and not self._state_problem():
            found["archive"] = "The archive of ended runs cannot be written."
        return found

    def failing_sources(self) -> list[FailingSource]:
        """Return what the collectors keep failing to read. A silent node's report is left out."""
        cluster = self._bus.engine.cluster
        # This runs every few seconds, so the healthy nodes are passed over cheaply.
        slow = {part.node for run in cluster.runs.values() for part in run.parts if part.unreadable}
        nodes = (x for x in cluster.nodes.values() if x.failing_sources or x.name in slow)
        return list(failing_sources(cluster, filter(self.is_reporting, nodes)))

    def _sources_problem(self) -> str | None:
        """Return the reason once serious failures have lasted `GRACE_S`. This also times them."""
        failing, now = self.failing_sources(), self._bus.clock()
        runs = self._bus.engine.cluster.runs.values()
        if not failing or not is_serious(failing, sum(run.ended_at is None for run in runs)):
            self._serious_since = None
            return None
        if self._serious_since is None:
            self._serious_since = now
        return summary(failing) if now - self._serious_since > GRACE_S else None

    def _engine_problem(self) -> str | None:
        if (stuck_s := self._bus.clock() - self._bus.engine.now) < _ENGINE_STUCK_S:
            return None
        return f"The engine has stood still for {format_duration(stuck_s)}."

    def _state_problem(self) -> str | None:
        failed = self._bus.store_failed or self._bus.store.is_degraded
        return "The state folder cannot be written." if failed else None

    def _collector_problem(self) -> str | None:
        if self._gpu_source is None:
            return None
        settings, age_s = self._config.collector, self._bus.clock() - self._gpu_source.sampled_at
        if age_s > max(GRACE_S, 3 * settings.interval + settings.driver_timeout):
            return f"The bot's own collector has taken no sample for {format_duration(age_s)}."
        return _DRIVER_FAULTS.get(self._gpu_source.driver)

    def _nodes_problem(self) -> str | None:
        # A bot without GPUs is on a head node. That node's own collector always reports, which is
        # no evidence that the GPU nodes can reach the bot, so the head node is not counted.
        has_no_gpus = self._gpu_source is not None and self._gpu_source.driver == "absent"
        head = self._config.collector.node if has_no_gpus else None
        nodes = [node for node in self._bus.engine.cluster.nodes.values() if node.name != head]
        late = len(self._bus.engine.cluster.behind)
        if late >= _MANY_LATE_NODES and late > len(nodes) / 2:
            return (
                f"The events of {late:,} nodes arrive late, so their alerts wait. "
                "The bot may be short of CPU time."
            )
        if not nodes or any(map(self.is_reporting, nodes)):
            return None
        return f"No node is reporting, out of {len(nodes):,}."

    def _delivery_problem(self) -> str | None:
        if (wait_s := self.longest_wait_s) <= GRACE_S:
            return None
        return f"Messages have waited undelivered for {format_duration(wait_s)}."

    def _receivers_problem(self) -> str | None:
        reasons = []
        for state in self.receiver_states():
            if state.failing_s > GRACE_S:
                lasted = format_duration(state.failing_s)
                reasons.append(f"Receiver {state.name} has failed for {lasted}: {state.failure}.")
            elif state.waited_s > GRACE_S:
                waited = format_duration(state.waited_s)
                reasons.append(f"Alerts have waited {waited} for receiver {state.name}.")
        return " ".join(reasons) or None

    def _socket_problem(self) -> str | None:
        if self._socket_down_at is None or self._socket_is_steady():
            return None
        if (down_s := self._bus.clock() - self._socket_down_at) <= GRACE_S:
            return None
        return f"The Socket Mode connection to Slack has been down for {format_duration(down_s)}."

    def _socket_is_steady(self) -> bool:
        up_at = self._socket_up_at
        return up_at is not None and self._bus.clock() - up_at >= _STEADY_SOCKET_S
