"""`gpuward-collector`: a collector that reports to a bot on another machine."""

import argparse
import asyncio
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ConfigDict, Field
from pydantic_settings import SettingsConfigDict

from collectors.agent import Agent
from collectors.clock import Clock, steady_clock
from collectors.config import CollectorSettings, default_state_dir
from collectors.gpus.source import NvmlSource
from collectors.link.base import Link, TurnedAwayError
from collectors.link.choose import choose_link
from collectors.service import first_error, run_until_signalled
from collectors.settings import ConfigError, Section, Settings, UserPath, load

_FAILED, _BAD_USAGE = 1, 2
_FLUSH_S = 2.0


class _Server(Section):
    model_config = ConfigDict(extra="ignore")

    state_dir: UserPath = Field(default_factory=default_state_dir)


class _Config(Settings):
    """The file may be the bot's too, so what only the bot reads is passed over."""

    model_config = SettingsConfigDict(extra="ignore")

    server: _Server = Field(default_factory=_Server)
    collector: CollectorSettings = Field(default_factory=CollectorSettings)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="gpuward-collector",
        description="Report this node's GPUs and runs to a gpuward bot on another machine. "
        "It needs the settings collector.bot_url and, unless that is NATS, collector.token.",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="default: $GPUWARD_CONFIG, ~/.config/gpuward/config.toml or /etc/gpuward/config.toml",
    )
    arguments = parser.parse_args()
    try:
        config, now = load(_Config, arguments.config, {}), steady_clock()
        run_until_signalled(partial(_collect, config, choose_link(config.collector, now), now))
    except (ConfigError, TurnedAwayError) as error:
        for line in str(error).splitlines():
            print(f"{parser.prog}: {''.join(filter(str.isprintable, line))}", file=sys.stderr)
        raise SystemExit(_BAD_USAGE if isinstance(error, ConfigError) else _FAILED) from None


async def _collect(config: _Config, link: Link, now: Clock, stop: asyncio.Event) -> None:
    settings = config.collector
    gpus = NvmlSource(watch_xids=settings.watch_xids, timeout_s=settings.driver_timeout)
    agent = Agent(settings, settings.state_dir or config.server.state_dir, gpus, link.publish, now)
    with first_error():
        async with asyncio.TaskGroup() as group:
            linked = group.create_task(link.run(agent.answer))
            polling = group.create_task(agent.run())
            await stop.wait()
            polling.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(link.flush(), _FLUSH_S)
            linked.cancel()
