"""The certificate that the bot presents."""

import ssl

from bot.config import ServerSettings
from collectors.settings import ConfigError


def serving_context(server: ServerSettings) -> ssl.SSLContext | None:
    if server.tls_cert is None:
        if server.tls_key:
            raise ConfigError("server.tls_key is set without server.tls_cert. Set both.")
        return None
    for setting, path in (("tls_cert", server.tls_cert), ("tls_key", server.tls_key)):
        try:
            if path:
                path.open("rb").close()
        except OSError as error:
            raise ConfigError(
                f"server.{setting}: {path} cannot be read: {error.strerror}. Check the path."
            ) from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(server.tls_cert, server.tls_key, password=b"")
    except ssl.SSLError:
        raise ConfigError(
            f"server.tls_cert: cannot use {server.tls_cert}. It must be a PEM certificate, with "
            "its own key, free of a passphrase, in the same file or in server.tls_key."
        ) from None
    return context
