"""Reads the files with which a client authenticates to NATS."""

import importlib.util
import re
import ssl
from pathlib import Path
from typing import NamedTuple

from collectors.common.settings import ConfigError, decode_saved_text
from collectors.link.tls import load_certificate, read_configured_file

_SEED = re.compile(r"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_JWT = re.compile(r"^\s*(eyJ[\w-]+\.[\w-]+\.[\w-]+)\s*$", re.MULTILINE)


class Identity(NamedTuple):
    """A NATS user's credentials, from a .creds file or from a file with only an nkey's seed."""

    seed: str  # the nkey's private key
    jwt: str | None  # None if the file holds only a seed


def read_identity(path: Path, setting: str) -> Identity:
    """Read a user's seed and JWT from a file. Raises `ConfigError`, naming `setting`, on failure.

    nats-py's own parser is not used: it loops forever on a file with no JWT, and misreads a file
    with CRLF line endings.
    """
    if importlib.util.find_spec("nkeys") is None:
        raise ConfigError(
            f"{setting} is set, but nkeys is not installed. "
            "Install gpuward with its extra `nats`, or `pip install nkeys` beside it."
        )
    text = decode_saved_text(read_configured_file(path, setting))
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
    """Load a client certificate into `context`, or raise `ConfigError`.

    `settings` holds the names of the certificate's setting and the key's, for error messages.
    """
    cert_setting, key_setting = settings
    load_certificate(context, cert, key, cert_setting=cert_setting, key_setting=key_setting)
