"""Commands that run a bot."""

from functools import partial
from pathlib import Path

from bot import app
from bot.cli.errors import FAILED, plain_errors
from bot.config import load_config
from bot.demo.play import play
from bot.store.database import StateError
from collectors.service import run_until_signalled


def serve(config_file: Path | None, record: Path | None) -> None:
    with plain_errors(StateError):
        run_until_signalled(partial(app.serve, load_config(config_file), record))


def demo(config_file: Path | None) -> None:
    with plain_errors(StateError):
        if not run_until_signalled(partial(play, load_config(config_file))):
            raise SystemExit(FAILED)
