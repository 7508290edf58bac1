"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The settings file. Default: $GPUWARD_CONFIG, "
        "~/.config/gpuward/config.toml or /etc/gpuward/config.toml.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BotUrl = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The address of a bot on another machine. Needs the setting server.admin_token.",
    ),
]
