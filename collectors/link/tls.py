"""TLS for links: which servers to trust, and which certificate to present."""

import ssl
from pathlib import Path

from collectors.common.settings import ConfigError, decode_saved_text

# OpenSSL's verification codes for "not yet valid" and "expired". These errors are worth retrying,
# because a node may see them only until its clock is set.
CERTIFICATE_DATE_ERRORS = (9, 10)


def client_context(ca_file: Path | None, setting: str = "collector.ca_file") -> ssl.SSLContext:
    """Create a client context that trusts only `ca_file`, or the system's authorities if None.

    Raises `ConfigError`, naming `setting`, if the file is unreadable or holds no certificate.
    """
    if ca_file is None:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The file may hold the server's own certificate rather than a root authority's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    data = read_configured_file(ca_file, setting)
    try:
        # `cadata` takes PEM as ASCII text, and DER as bytes.
        text = decode_saved_text(data).encode("ascii", "ignore").decode()
        context.load_verify_locations(cadata=text if "-----BEGIN" in text else data)
    except (ssl.SSLError, ValueError):
        raise ConfigError(
            f"{setting}: {ca_file} holds no certificate. "
            "Name the PEM file of the server's certificate, or of the authority that signed it."
        ) from None
    return context


def load_certificate(
    context: ssl.SSLContext, cert: Path, key: Path | None, *, cert_setting: str, key_setting: str
) -> None:
    """Make `context` present a certificate. With no `key`, the key must be in the `cert` file.

    Raises `ConfigError`, naming the settings, if the files cannot be used.
    """
    # Read both files first, because OpenSSL's error does not name the file that is missing.
    read_configured_file(cert, cert_setting)
    if key:
        read_configured_file(key, key_setting)
    try:
        # Without a password argument, OpenSSL would prompt at the terminal for an encrypted key.
        context.load_cert_chain(cert, key, password=b"")
    except OSError:
        raise ConfigError(
            f"{cert_setting}: cannot use {cert}. It must be a PEM certificate, with its own key "
            f"in the same file or in {key_setting}. The key must have no passphrase."
        ) from None


def read_configured_file(path: Path, setting: str) -> bytes:
    """Read the file that a setting names. Raises `ConfigError`, naming `setting`, on failure."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"{setting}: {path} cannot be read: {error.strerror}. Check the path."
        ) from None


def certificate_error_text(
    url: str, error: BaseException, setting: str = "collector.ca_file"
) -> str:
    """Return a message that explains why a server's certificate was rejected, and the fix."""
    reason = str(getattr(error, "verify_message", error)).rstrip(".")
    return (
        f"The certificate of {url} is not trusted: {reason}. Set {setting} to the "
        "authority that signed it, and use a host name that is in the certificate."
    )
