"""The `[collector]` and `[ssh]` sections. `config.example.toml` explains each setting."""

import os
import re
import socket
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from collectors.common.settings import (
    Choice,
    Items,
    Names,
    OptionalText,
    PositiveDuration,
    Secret,
    Section,
    Table,
    Texts,
    UserPath,
)
from collectors.logs.patterns import check_pattern


def default_state_dir() -> Path:
    """Return gpuward's folder under XDG_STATE_HOME. A leading `~` is left for `UserPath`."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "gpuward")


def short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


def _checked_pattern(pattern: str) -> str:
    check_pattern(pattern)
    return pattern


# A host as ssh takes it, or a range such as gpu[01-16]. It cannot start with "-", like an option.
Host = Annotated[str, Field(pattern=r"^[\w\[][\w.@:,\[\]-]*$")]


_NATS_SCHEMES = ("nats://", "tls://")
_NATS_SERVER = re.compile(
    r"(?:nats|tls)://(?:[^\s/?#\[\]]+@)?(?:[a-zA-Z0-9_.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]+)?"
)


def nats_servers(addresses: str) -> str:
    """Normalise a comma-separated list of NATS servers, or raise ValueError.

    The first address must have a scheme. A later address without one gets `nats://`.
    """
    parts = filter(None, (part.strip().rstrip("/") for part in addresses.split(",")))
    servers = [part if "://" in part else f"nats://{part}" for part in parts]
    if not addresses.startswith(_NATS_SCHEMES) or not all(map(_is_nats_server, servers)):
        raise ValueError(
            'must list NATS servers, such as "nats://a:4222,nats://b:4222", '
            "with any special characters in a password percent-encoded"
        )
    return ",".join(servers)


def _is_nats_server(address: str) -> bool:
    try:
        return bool(_NATS_SERVER.fullmatch(address)) and urlsplit(address).port != 0
    except ValueError:
        return False


def _checked_bot_url(url: str | None) -> str | None:
    if url is not None and url.startswith(_NATS_SCHEMES):
        return nats_servers(url)
    if url is not None and not re.fullmatch(r"(http|ws)s?://[^\s/@]+(/\S*)?", url):
        raise ValueError(
            'must be the bot\'s address, such as "http://bot:8765", '
            'or a NATS address, such as "nats://a:4222"'
        )
    return url


def _as_ssh_arguments(options: object) -> object:
    """Split ssh options that were given as one comma-separated string.

    A comma inside an option's value is kept: `-J,a,b` becomes `-J` and `a,b`, which names two jump
    hosts. A JSON list is left for `Items` to parse.
    """
    if not isinstance(options, str) or options.lstrip().startswith("["):
        return options
    arguments: list[str] = []
    for option in re.split(r",\s*(?=-)", options.strip(", ")):
        flag_and_value = re.split(r"(?<=^-\w)\s*,", option)
        arguments += [word for word in flag_and_value if word]
    return arguments


class SshSettings(Section):
    """The `[ssh]` section: hosts that are read through ssh, with no collector on them."""

    hosts: Names[Host] = ()
    options: Annotated[Items[str], BeforeValidator(_as_ssh_arguments)] = ()
    timeout: PositiveDuration = 20
    parallel: Annotated[int, Field(ge=1, le=1024)] = 32


class KubernetesSettings(Section):
    """The `[collector.kubernetes]` section: whose a workload is, and which resources are GPUs."""

    owner_keys: Names[str] = (
        "gpuward/owner",
        "gpuward.io/owner",
        "owner",
        "user",
        "hub.jupyter.org/username",
        "skypilot-user",
    )
    namespace_owners: Table[str] = Field(default_factory=dict)
    gpu_resources: Names[str] = ("nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-*")


class CollectorSettings(Section):
    """The `[collector]` section: what a collector reads, and how it reaches the bot."""

    enabled: bool = True
    # Written as `{1,100}`, the limit would make the compiled pattern take megabytes of memory.
    node: Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=100)] = Field(
        default_factory=short_host_name
    )
    interval: PositiveDuration = 10
    scheduler: Choice[Literal["auto", "slurm", "gridengine", "kubernetes", "none"]] = "auto"
    poll_scheduler: bool | None = None
    scheduler_interval: PositiveDuration | None = None
    scheduler_host: Host | None = None
    scheduler_path: OptionalText = None
    scheduler_env: Table[str] = Field(default_factory=dict)
    gpu_resource: str = "gpu"
    follow_jobs: bool = True
    bot_url: Annotated[OptionalText, AfterValidator(_checked_bot_url), Field(repr=False)] = None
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
    log_patterns: Texts[Annotated[str, AfterValidator(_checked_pattern)]] = ()
    allow_cancel: bool = True
    kubernetes: KubernetesSettings = Field(default_factory=KubernetesSettings)

    @property
    def uses_nats(self) -> bool:
        """Whether `bot_url` names NATS servers rather than the bot itself."""
        return (self.bot_url or "").startswith(_NATS_SCHEMES)
