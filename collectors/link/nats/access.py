"""Turns settings into the addresses and credentials for connecting to NATS."""

import importlib.util
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import SecretStr

from collectors.common.settings import ConfigError
from collectors.config import CollectorSettings
from collectors.link.nats.keys import Identity, present_certificate, read_identity
from collectors.link.tls import client_context

_DEFAULT_PORT = 4222


@dataclass(frozen=True)
class SettingNames:
    """The settings' names for use in error messages. They differ for a collector and the bot."""

    url: str
    user: str
    password: str
    token: str
    ca_file: str
    creds_file: str
    cert: str
    key: str


@dataclass(frozen=True)
class Files:
    """The paths of the certificates and keys for a NATS connection."""

    ca: Path | None  # the authority that signed the server's certificate
    creds: Path | None  # a .creds file, or a file with an nkey's seed
    cert: Path | None  # the client's certificate
    key: Path | None  # that certificate's key, if it is in a separate file


@dataclass(frozen=True)
class Access:
    """Everything needed to connect to NATS. Its `str` lists the servers, and is safe to log."""

    servers: tuple[str, ...]  # URLs without their credentials
    user: str | None
    password: str | None = field(repr=False)
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None
    files: Files
    names: SettingNames

    def __str__(self) -> str:
        return ",".join(self.servers)

    def load_keys(self) -> Identity | None:
        """Load the client certificate into `tls`, and return the identity in the creds file.

        Call this before each connection, because these files expire and are replaced. Raises
        `ConfigError` if a file cannot be used.
        """
        files, names = self.files, self.names
        if self.tls and files.cert:
            present_certificate(self.tls, files.cert, files.key, (names.cert, names.key))
        return read_identity(files.creds, names.creds_file) if files.creds else None


def collector_access(settings: CollectorSettings) -> Access:
    """Build the `Access` that the `[collector]` settings describe, or raise `ConfigError`."""
    names = SettingNames(
        url="collector.bot_url",
        user="collector.nats_user",
        password="collector.nats_password",
        token="collector.token",
        ca_file="collector.ca_file",
        creds_file="collector.nats_creds_file",
        cert="collector.nats_cert",
        key="collector.nats_key",
    )
    return read_access(
        names,
        settings.bot_url or "",
        settings.nats_user,
        settings.nats_password,
        settings.token,
        Files(settings.ca_file, settings.nats_creds_file, settings.nats_cert, settings.nats_key),
    )


def read_access(
    names: SettingNames,
    addresses: str,
    user: str | None,
    password: SecretStr | None,
    token: SecretStr | None,
    files: Files,
) -> Access:
    """Validate NATS settings and build an `Access` from them, or raise `ConfigError`.

    `addresses` is a comma-separated list of URLs, which may contain credentials. The `user` and
    `password` arguments take precedence over a user and a password in a URL.
    """
    if importlib.util.find_spec("nats") is None:
        raise ConfigError(
            f"{names.url} is a NATS address, but nats-py is not installed. "
            "Install gpuward with its extra `nats`, or `pip install nats-py` beside it."
        )
    urls = [urlsplit(address) for address in addresses.split(",")]
    servers = tuple(map(_server_address, urls))
    password_text = password.get_secret_value() if password else None
    token_text = token.get_secret_value() if token else None
    if login := next((url for url in urls if url.username), None):
        name_in_url = unquote(login.username or "")
        if login.password is not None:  # nats://USER:PASSWORD@host
            user = user or name_in_url
            password_text = password_text or unquote(login.password)
        elif password_text:  # nats://USER@host, with the password in a setting
            user = user or name_in_url
        else:  # nats://TOKEN@host
            token_text = name_in_url
    if bool(user) != bool(password_text):
        raise ConfigError(f"{names.user} and {names.password} go together. Set both, or neither.")
    if user and files.creds:
        raise ConfigError(f"{names.creds_file} takes the place of a user. Set one or the other.")
    if files.key and not files.cert:
        raise ConfigError(f"{names.key} is set without {names.cert}. Set both.")
    secure = files.ca or files.cert or any(url.scheme == "tls" for url in urls)
    tls = client_context(files.ca, names.ca_file) if secure else None
    if user or files.creds:
        token_text = None
    access = Access(servers, user, password_text, token_text, tls, files, names)
    access.load_keys()  # report an unusable file at start-up
    return access


def _server_address(url: SplitResult) -> str:
    """Return the URL as `SCHEME://HOST:PORT`, without any credentials."""
    host_and_port = url.netloc.rpartition("@")[2]
    if not url.port:
        host_and_port += f":{_DEFAULT_PORT}"
    return f"{url.scheme}://{host_and_port}"
