"""Whether the bot listens on NATS, and where."""

from bot.config import Config, ServerSettings
from collectors.link.nats.access import Access, Files, SettingNames, collector_access, read_access

_KEYS = ("url", "user", "password", "token", "ca_file", "creds_file", "cert", "key")


def has_own_settings(server: ServerSettings) -> bool:
    return any(getattr(server, f"nats_{key}") for key in _KEYS)


def bot_access(config: Config) -> Access | None:
    """Raises `ConfigError`."""
    server, collector = config.server, config.collector
    shared = collector.bot_url if collector.uses_nats else None
    url = server.nats_url.get_secret_value() if server.nats_url else shared
    if url is None:
        return None
    if not has_own_settings(server):
        return collector_access(collector)
    ca_file = server.nats_ca_file or (collector.ca_file if shared else None)
    return read_access(
        SettingNames(*(f"server.nats_{key}" for key in _KEYS)),
        url,
        server.nats_user,
        server.nats_password,
        server.nats_token,
        Files(ca_file, server.nats_creds_file, server.nats_cert, server.nats_key),
    )
