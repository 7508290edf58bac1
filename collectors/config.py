"""The `[collector]` section."""

import socket
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from collectors.logs.patterns import check_pattern
from collectors.settings import Items, PositiveDuration, Section


def short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


def _usable(pattern: str) -> str:
    check_pattern(pattern)
    return pattern


class CollectorSettings(Section):
    enabled: bool = True
    node: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")] = Field(default_factory=short_host_name)
    interval: PositiveDuration = 10
    scheduler: Literal["auto", "slurm", "gridengine", "none"] = "auto"
    driver_timeout: PositiveDuration = 20
    watch_xids: bool = True
    log_patterns: Items[Annotated[str, AfterValidator(_usable)]] = ()
    allow_cancel: bool = True
