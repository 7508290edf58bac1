"""Chooses between the WebSocket link and the NATS link."""

from collectors.common.clock import Clock
from collectors.config import CollectorSettings
from collectors.link.base import Link
from collectors.link.frames import PING_S
from collectors.link.nats.access import collector_access
from collectors.link.websocket import WebSocketLink


def choose_link(settings: CollectorSettings, now: Clock, ping_s: float = PING_S) -> Link:
    """Create the link that `collector.bot_url` selects. Raises `ConfigError` for bad settings."""
    if not settings.uses_nats:
        return WebSocketLink(settings, now, ping_s)
    access = collector_access(settings)
    # nats-py is optional, and `collector_access` has just checked that it is installed.
    from collectors.link.nats.link import NatsLink

    return NatsLink(settings, access, now, ping_s)
