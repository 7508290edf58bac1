"""`gpuward-collector`: a collector that reports to a bot on another machine."""

import argparse
import asyncio
import logging
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ConfigDict, Field
from pydantic_settings import SettingsConfigDict

from collectors.agent import Agent
from collectors.clock import Clock, steady_clock
from collectors.config import CollectorSettings
from collectors.gpus.source import NvmlSource
from collectors.link.base import Link, TurnedAwayError
from collectors.link.websocket import WebSocketLink
from collectors.service import run_until_signalled
from collectors.settings import ConfigError, Section, Settings, UserPath, load

_FAILED, _BAD_USAGE = 1, 2
_FLUSH_S = 2.0
_EXIT_S = 4.0


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "gpuward")


class _Server(Section):
    model_config = ConfigDict(extra="ignore")

    state_dir: UserPath = Field(default_factory=_default_state_dir)


class _Config(Settings):
    """The file may be the bot's too, so what only the bot reads is passed over."""

    model_config = SettingsConfigDict(extra="ignore")

    server: _Server = Field(default_factory=_Server)
    collector: CollectorSettings = Field(default_factory=CollectorSettings)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="gpuward-collector",
        description="Report this node's GPUs and runs to a gpuward bot on another machine. "
        "It needs the settings collector.bot_url and collector.token.",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="default: $GPUWARD_CONFIG, ~/.config/gpuward/config.toml or /etc/gpuward/config.toml",
    )
    arguments = parser.parse_args()
    logging.getLogger("apscheduler.executors.default").addFilter(_is_no_cancellation)
    try:
        config, now = load(_Config, arguments.config, {}), steady_clock()
        run_until_signalled(partial(_collect, config, WebSocketLink(config.collector, now), now))
    except (ConfigError, TurnedAwayError) as error:
        for line in str(error).splitlines():
            print(f"{parser.prog}: {''.join(filter(str.isprintable, line))}", file=sys.stderr)
        raise SystemExit(_BAD_USAGE if isinstance(error, ConfigError) else _FAILED) from None


async def _collect(config: _Config, link: Link, now: Clock, stop: asyncio.Event) -> None:
    settings = config.collector
    gpus = NvmlSource(watch_xids=settings.watch_xids, timeout_s=settings.driver_timeout)
    agent = Agent(settings, settings.state_dir or config.server.state_dir, gpus, link.publish, now)
    try:
        async with asyncio.TaskGroup() as group:
            linked = group.create_task(link.run(agent.answer))
            polling = group.create_task(agent.run())
            await stop.wait()
            _exit_within(_EXIT_S)
            polling.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(link.flush(), _FLUSH_S)
            linked.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """APScheduler logs a poll that was cut short by our stopping as though it had failed."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


def _exit_within(seconds: float) -> None:
    """Python waits at exit for a name lookup, which can hang for minutes."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
