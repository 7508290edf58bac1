"""Which NATS servers to call, and how to log in."""

import importlib.util
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import SecretStr

from collectors.config import CollectorSettings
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


@dataclass(frozen=True)
class Access:
    servers: tuple[str, ...]  # with no credentials in them, so fit to be shown
    user: str | None
    password: str | None = field(repr=False)
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None
    names: SettingNames

    def __str__(self) -> str:
        return ",".join(self.servers)


def collector_access(settings: CollectorSettings) -> Access:
    keys = ("bot_url", "nats_user", "nats_password", "token", "ca_file")
    return read_access(
        SettingNames(*(f"collector.{key}" for key in keys)),
        settings.bot_url or "",
        settings.nats_user,
        settings.nats_password,
        settings.token,
        settings.ca_file,
    )


def read_access(
    names: SettingNames,
    addresses: str,
    user: str | None,
    password: SecretStr | None,
    token: SecretStr | None,
    ca_file: Path | None,
) -> Access:
    """Credentials in settings win over those in an address. Raises `ConfigError`."""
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
    secure = ca_file or any(url.scheme == "tls" for url in urls)
    tls = trusting(ca_file, names.ca_file) if secure else None
    return Access(servers, user, secret, None if user else key, tls, names)
