"""Deciding whether to trust the certificate of the bot, or of a NATS server."""

import ssl
from pathlib import Path

from collectors.settings import ConfigError, decode_saved_text

# OpenSSL's "not yet valid" and "expired", which a node may see until its clock is set.
OUT_OF_DATE = (9, 10)


def trusting(ca_file: Path | None, setting: str = "collector.ca_file") -> ssl.SSLContext:
    """Trusts the certificates in the file alone or, with no file, the system's authorities."""
    if ca_file is None:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it may be the bot's own certificate
    try:
        data = ca_file.read_bytes()
        text = decode_saved_text(data).encode("ascii", "ignore").decode()
        context.load_verify_locations(cadata=text if "-----BEGIN" in text else data)
    except (ssl.SSLError, ValueError):
        raise ConfigError(
            f"{setting}: {ca_file} holds no certificate. "
            "Name the PEM file of the server's certificate, or of the authority that signed it."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"{setting}: {ca_file} cannot be read: {error.strerror}. Check the path."
        ) from None
    return context


def distrust(url: str, error: BaseException, setting: str = "collector.ca_file") -> str:
    reason = str(getattr(error, "verify_message", error)).rstrip(".")
    return (
        f"The certificate of {url} is not trusted: {reason}. Set {setting} to the "
        "authority that signed it, and call it by a name that is in the certificate."
    )
