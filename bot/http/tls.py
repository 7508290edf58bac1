"""TLS for the bot's TCP listener."""

import ssl

from bot.config import ServerSettings
from collectors.common.settings import ConfigError
from collectors.link.tls import load_certificate


def serving_context(server: ServerSettings) -> ssl.SSLContext | None:
    """Create the server's TLS context, or return None if `server.tls_cert` is not set.

    Raises `ConfigError` if the certificate or its key cannot be used.
    """
    if server.tls_cert is None:
        if server.tls_key:
            raise ConfigError("server.tls_key is set without server.tls_cert. Set both.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_certificate(
        context,
        server.tls_cert,
        server.tls_key,
        cert_setting="server.tls_cert",
        key_setting="server.tls_key",
    )
    return context
