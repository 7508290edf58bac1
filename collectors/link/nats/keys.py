"""The files by which a client proves to NATS who it is. Each function raises `ConfigError`."""

import importlib.util
import re
import ssl
from pathlib import Path
from typing import NamedTuple

from collectors.settings import ConfigError, decode_saved_text

_SEED = re.compile(r"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_JWT = re.compile(r"^\s*(eyJ[\w-]+\.[\w-]+\.[\w-]+)\s*$", re.MULTILINE)


class Identity(NamedTuple):
    seed: str
    jwt: str | None  # a bare nkey has none


def read_identity(path: Path, setting: str) -> Identity:
    """nats-py would read for ever in a file with no JWT, and mangle one with CRLF."""
    if importlib.util.find_spec("nkeys") is None:
        raise ConfigError(
            f"{setting} is set, but nkeys is not installed. "
            "Install gpuward with its extra `nats`, or `pip install nkeys` beside it."
        )
    text = decode_saved_text(_read(path, setting))
    seed, jwt = _SEED.search(text), _JWT.search(text)
    if seed is None:
        raise ConfigError(
            f"{setting}: {path} holds no user's seed. "
            "Name a .creds file, or a file with an nkey's seed, which starts with SU."
        )
    return Identity(seed[1], jwt[1] if jwt else None)


def present_certificate(
    context: ssl.SSLContext, cert: Path, key: Path | None, settings: tuple[str, str]
) -> None:
    for path, setting in zip((cert, key), settings, strict=True):
        if path:
            _read(path, setting)  # OpenSSL does not say which is missing
    try:
        # With no password given, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(cert, key, password=b"")
    except OSError:
        raise ConfigError(
            f"{settings[0]}: cannot use {cert}. It must be a PEM certificate, with its own key, "
            f"free of a passphrase, in the same file or in {settings[1]}."
        ) from None


def _read(path: Path, setting: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"{setting}: {path} cannot be read: {error.strerror}. Check the path."
        ) from None
