"""`gpuward serve` and `gpuward demo`: the commands that run a bot."""

import asyncio
import gc
from functools import partial
from pathlib import Path

from bot import app
from bot.cli.errors import FAILED, UsageError, plain_errors
from bot.config import load_config
from bot.demo.scenario import run_demo
from bot.event_loop import BatchingSelector, collect_garbage
from bot.store.database import StateError
from collectors.common.service import run_until_signalled

_SHUTDOWN_S_PER_NODE = 0.0015  # the time allowed to close a node's connection and store its state


def serve(config_file: Path | None, record: Path | None, *, shadow: bool) -> None:
    """Run the bot until it is signalled. If `record` is given, append every event to that file."""
    with plain_errors(StateError):
        config = load_config(config_file)
        if shadow:
            alerts = config.alerts.model_copy(update={"shadow": True})
            config = config.model_copy(update={"alerts": alerts})
        # The id of a Slack user group starts with S. Shadow mode sends to a person, not a group.
        people = [name for name in config.slack.admins if "@" in name or not name.startswith("S")]
        if config.alerts.shadow and config.slack.bot_token and not people:
            raise UsageError("Shadow mode needs a person, by id or email, under slack.admins.")
        selector = BatchingSelector()

        async def main(stop: asyncio.Event) -> None:
            collecting = asyncio.create_task(collect_garbage())
            try:
                await app.serve(config, record, selector, stop)
            finally:
                collecting.cancel()

        gc.disable()  # `collect_garbage` does its work, with shorter pauses
        try:
            run_until_signalled(
                main, selector.new_loop, lambda: len(selector.collectors) * _SHUTDOWN_S_PER_NODE
            )
        finally:
            # Otherwise Python spends a second at exit on collecting a large cluster's state.
            gc.freeze()
            gc.enable()


def demo(config_file: Path | None) -> None:
    """Play the demo on simulated GPUs, and exit with status 1 if it does not succeed."""
    with plain_errors(StateError):
        if not run_until_signalled(partial(run_demo, load_config(config_file))):
            raise SystemExit(FAILED)
