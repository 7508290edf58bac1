"""The `[collector]` section."""

import socket
from typing import Annotated, Literal

from pydantic import Field

from collectors.settings import PositiveDuration, Section


def short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


class CollectorSettings(Section):
    enabled: bool = True
    node: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")] = Field(default_factory=short_host_name)
    interval: PositiveDuration = 10
    scheduler: Literal["auto", "slurm", "gridengine", "none"] = "auto"
    driver_timeout: PositiveDuration = 30
    watch_xids: bool = True
    allow_cancel: bool = True
