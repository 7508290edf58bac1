"""Builds the client for a receiver's type."""

from bot.config import ReceiverSettings
from bot.receivers.alertmanager import AlertmanagerClient
from bot.receivers.client import Client
from bot.receivers.webhook import WebhookClient
from collectors.common.settings import ConfigError


def choose_client(settings: ReceiverSettings) -> Client:
    """Return a client that has not connected yet. Raises `ConfigError`."""
    if settings.type == "alertmanager":
        return AlertmanagerClient(settings)
    if settings.type == "webhook":
        return WebhookClient(settings)
    try:
        from bot.receivers.apprise import AppriseClient
    except ImportError:
        raise ConfigError(
            f"Receiver {settings.name}: Apprise is missing or too old. "
            "Install gpuward with its extra, as in: pip install '.[apprise]'"
        ) from None
    return AppriseClient(settings)
