"""Commands that run a bot."""

import gc
from functools import partial
from pathlib import Path

from bot import app
from bot.cli.errors import FAILED, UsageError, plain_errors
from bot.config import load_config
from bot.demo.play import play
from bot.dozing import DozingSelector
from bot.store.database import StateError
from collectors.service import run_until_signalled

# Each poll replaces objects that last until the next. Python's 700 takes that for growth, and keeps
# stopping the loop to search a large cluster's whole state for cycles.
_NEW_OBJECTS_TO_COLLECT = 50_000


def serve(config_file: Path | None, record: Path | None, *, shadow: bool) -> None:
    with plain_errors(StateError):
        config = load_config(config_file)
        if shadow:
            alerts = config.alerts.model_copy(update={"shadow": True})
            config = config.model_copy(update={"alerts": alerts})
        people = [each for each in config.slack.admins if "@" in each or not each.startswith("S")]
        if config.alerts.shadow and config.slack.bot_token and not people:
            raise UsageError("Shadow mode needs a person, by id or email, under slack.admins.")
        gc.set_threshold(_NEW_OBJECTS_TO_COLLECT)
        selector = DozingSelector()
        run_until_signalled(partial(app.serve, config, record, selector), selector.new_loop)
        gc.freeze()  # or Python spends a second at exit collecting a large cluster's state


def demo(config_file: Path | None) -> None:
    with plain_errors(StateError):
        if not run_until_signalled(partial(play, load_config(config_file))):
            raise SystemExit(FAILED)
