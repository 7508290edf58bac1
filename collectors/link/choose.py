"""The link that `collector.bot_url` asks for."""

from collectors.clock import Clock
from collectors.config import CollectorSettings
from collectors.link.base import Link
from collectors.link.frames import PING_S
from collectors.link.nats.access import collector_access
from collectors.link.websocket import WebSocketLink


def choose_link(settings: CollectorSettings, now: Clock, ping_s: float = PING_S) -> Link:
    """Raises `ConfigError`."""
    if not settings.uses_nats:
        return WebSocketLink(settings, now, ping_s)
    access = collector_access(settings)
    from collectors.link.nats.link import NatsLink  # nats-py is an extra

    return NatsLink(settings, access, now, ping_s)
