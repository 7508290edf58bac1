"""Works out from the settings whether the bot uses NATS, and how it connects."""

from bot.config import Config, ServerSettings
from collectors.link.nats.access import Access, Files, SettingNames, collector_access, read_access

# The `server.nats_*` settings, in the order of the fields of `SettingNames`.
_KEYS = ("url", "user", "password", "token", "ca_file", "creds_file", "cert", "key")


def has_own_settings(server: ServerSettings) -> bool:
    """Return whether any `server.nats_*` setting is set."""
    return any(getattr(server, f"nats_{key}") for key in _KEYS)


def bot_access(config: Config) -> Access | None:
    """Return the bot's access to NATS, or None if it does not use NATS.

    With no `server.nats_*` setting, the bot uses the `[collector]` settings. Otherwise only the
    address and the CA file default to the collector's. Raises `ConfigError` for bad settings.
    """
    server, collector = config.server, config.collector
    collector_url = collector.bot_url if collector.uses_nats else None
    url = server.nats_url.get_secret_value() if server.nats_url else collector_url
    if url is None:
        return None
    if not has_own_settings(server):
        return collector_access(collector)
    ca_file = server.nats_ca_file or (collector.ca_file if collector_url else None)
    return read_access(
        SettingNames(*(f"server.nats_{key}" for key in _KEYS)),
        url,
        server.nats_user,
        server.nats_password,
        server.nats_token,
        Files(ca_file, server.nats_creds_file, server.nats_cert, server.nats_key),
    )
