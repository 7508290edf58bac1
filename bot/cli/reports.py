"""Commands that print a report and need no bot."""

import json
from pathlib import Path

from bot.cli.errors import plain_errors
from bot.config import load_config
from bot.slack import manifest as slack_app


def manifest(config_file: Path | None, *, as_json: bool) -> None:
    with plain_errors():
        settings = load_config(config_file).slack
    if as_json:
        print(json.dumps(slack_app.manifest(settings), indent=2))
    else:
        print(slack_app.manifest_yaml(settings))
