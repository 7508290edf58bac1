"""The `[collector]` section."""

import os
import re
import socket
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from collectors.logs.patterns import check_pattern
from collectors.settings import (
    Items,
    OptionalText,
    PositiveDuration,
    Secret,
    Section,
    Table,
    Texts,
    UserPath,
)


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "gpuward")


def short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


def _usable(pattern: str) -> str:
    check_pattern(pattern)
    return pattern


Host = Annotated[str, Field(pattern=r"^[\w\[][\w.@:,\[\]-]*$")]


_NATS_SCHEMES = ("nats://", "tls://")
_NATS_SERVER = re.compile(
    r"(?:nats|tls)://(?:[^\s/?#\[\]]+@)?(?:[a-zA-Z0-9_.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]+)?"
)


def nats_servers(addresses: str) -> str:
    """Tidied, and each with its scheme."""
    parts = filter(None, (each.strip().rstrip("/") for each in addresses.split(",")))
    servers = [each if "://" in each else f"nats://{each}" for each in parts]
    if not addresses.startswith(_NATS_SCHEMES) or not all(map(_is_nats_server, servers)):
        raise ValueError(
            'must list NATS servers, such as "nats://a:4222,nats://b:4222", '
            "with any signs in a password percent-encoded"
        )
    return ",".join(servers)


def _is_nats_server(address: str) -> bool:
    try:
        return bool(_NATS_SERVER.fullmatch(address)) and urlsplit(address).port != 0
    except ValueError:
        return False


def _link_address(url: str | None) -> str | None:
    if url is not None and url.startswith(_NATS_SCHEMES):
        return nats_servers(url)
    if url is not None and not re.fullmatch(r"(http|ws)s?://[^\s/@]+(/\S*)?", url):
        raise ValueError(
            'must be the bot\'s address, such as "http://bot:8765", or NATS\'s, "nats://a:4222"'
        )
    return url


def _as_arguments(options: object) -> object:
    """In one string, a comma after an option's value is part of it: `-J,a,b` names two hops."""
    if not isinstance(options, str) or options.lstrip().startswith("["):
        return options
    pieces = re.split(r",\s*(?=-)", options.strip(", "))
    return [word for piece in pieces for word in re.split(r"(?<=^-\w)\s*,", piece) if word]


class SshSettings(Section):
    hosts: Items[Host] = ()
    options: Annotated[Items[str], BeforeValidator(_as_arguments)] = ()
    timeout: PositiveDuration = 20
    parallel: Annotated[int, Field(ge=1, le=1024)] = 32


class CollectorSettings(Section):
    enabled: bool = True
    node: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")] = Field(default_factory=short_host_name)
    interval: PositiveDuration = 10
    scheduler: Literal["auto", "slurm", "gridengine", "none"] = "auto"
    poll_scheduler: bool | None = None
    scheduler_interval: PositiveDuration | None = None
    scheduler_host: Host | None = None
    scheduler_path: OptionalText = None
    scheduler_env: Table[str] = Field(default_factory=dict)
    gpu_resource: str = "gpu"
    follow_jobs: bool = True
    bot_url: Annotated[OptionalText, AfterValidator(_link_address), Field(repr=False)] = None
    token: Secret = None
    nats_user: OptionalText = None
    nats_password: Secret = None
    nats_creds_file: UserPath | None = None
    nats_cert: UserPath | None = None
    nats_key: UserPath | None = None
    ca_file: UserPath | None = None
    state_dir: UserPath | None = None
    driver_timeout: PositiveDuration = 20
    watch_xids: bool = True
    log_patterns: Texts[Annotated[str, AfterValidator(_usable)]] = ()
    allow_cancel: bool = True

    @property
    def uses_nats(self) -> bool:
        return (self.bot_url or "").startswith(_NATS_SCHEMES)
