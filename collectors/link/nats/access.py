"""Which NATS servers to call, and how to log in."""

import importlib.util
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import SecretStr

from collectors.config import CollectorSettings
from collectors.link.nats.keys import Identity, present_certificate, read_identity
from collectors.link.tls import trusting
from collectors.settings import ConfigError

_USUAL_PORT = 4222


@dataclass(frozen=True)
class SettingNames:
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
    ca: Path | None
    creds: Path | None
    cert: Path | None
    key: Path | None


@dataclass(frozen=True)
class Access:
    servers: tuple[str, ...]  # with no credentials in them, so fit to be shown
    user: str | None
    password: str | None = field(repr=False)
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None
    files: Files
    names: SettingNames

    def __str__(self) -> str:
        return ",".join(self.servers)

    def load_keys(self) -> Identity | None:
        """Before each connection, since they expire and are replaced. Raises `ConfigError`."""
        files, names = self.files, self.names
        if self.tls and files.cert:
            present_certificate(self.tls, files.cert, files.key, (names.cert, names.key))
        return read_identity(files.creds, names.creds_file) if files.creds else None


def collector_access(settings: CollectorSettings) -> Access:
    keys: tuple[str, ...] = ("bot_url", "nats_user", "nats_password", "token", "ca_file")
    keys += ("nats_creds_file", "nats_cert", "nats_key")
    return read_access(
        SettingNames(*(f"collector.{key}" for key in keys)),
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
    """A user and a password in settings win over those in an address. Raises `ConfigError`."""
    if importlib.util.find_spec("nats") is None:
        raise ConfigError(
            f"{names.url} is a NATS address, but nats-py is not installed. "
            "Install gpuward with its extra `nats`, or `pip install nats-py` beside it."
        )
    urls = [urlsplit(each) for each in addresses.split(",")]
    servers = tuple(
        f"{url.scheme}://{url.netloc.rpartition('@')[2]}{'' if url.port else f':{_USUAL_PORT}'}"
        for url in urls
    )
    secret, key = (each.get_secret_value() if each else None for each in (password, token))
    if login := next((url for url in urls if url.username), None):
        if login.password is not None:
            user, secret = user or unquote(login.username or ""), secret or unquote(login.password)
        elif secret:
            user = user or unquote(login.username or "")
        else:
            key = unquote(login.username or "")
    if bool(user) != bool(secret):
        raise ConfigError(f"{names.user} and {names.password} go together. Set both, or neither.")
    if user and files.creds:
        raise ConfigError(f"{names.creds_file} takes the place of a user. Set one or the other.")
    if files.key and not files.cert:
        raise ConfigError(f"{names.key} is set without {names.cert}. Set both.")
    secure = files.ca or files.cert or any(url.scheme == "tls" for url in urls)
    tls = trusting(files.ca, names.ca_file) if secure else None
    access = Access(servers, user, secret, None if user or files.creds else key, tls, files, names)
    access.load_keys()
    return access
