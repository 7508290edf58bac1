"""The `gpuward-collector` program: a collector that reports to a bot on another machine."""

import argparse
import asyncio
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ConfigDict, Field
from pydantic_settings import SettingsConfigDict

from collectors.agent import Agent
from collectors.common.clock import Clock, steady_clock
from collectors.common.liveness import keep_creating
from collectors.common.service import first_error, run_until_signalled
from collectors.common.settings import ConfigError, Section, Settings, UserPath, load
from collectors.config import CollectorSettings, default_state_dir
from collectors.gpus.source import NvmlSource
from collectors.link.base import Link, LinkRejectedError
from collectors.link.choose import choose_link

_FAILED, _BAD_USAGE = 1, 2  # exit statuses
_FLUSH_TIMEOUT_S = 2.0  # how long shutdown waits for queued events to be sent


class _Server(Section):
    """The `[server]` section, of which a collector reads only the default for its `state_dir`."""

    model_config = ConfigDict(extra="ignore")

    state_dir: UserPath = Field(default_factory=default_state_dir)


class _Config(Settings):
    """The collector's settings. Other sections are ignored, since the bot may share the file."""

    model_config = SettingsConfigDict(extra="ignore")

    server: _Server = Field(default_factory=_Server)
    collector: CollectorSettings = Field(default_factory=CollectorSettings)


def main() -> None:
    """Run a collector until it is signalled. Exit 2 for bad settings, or 1 if it is rejected."""
    parser = argparse.ArgumentParser(
        prog="gpuward-collector",
        description="Report this node's GPUs and runs to a gpuward bot on another machine. "
        "Set collector.bot_url to the address of the bot or of NATS. "
        "A direct link to the bot also needs collector.token.",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="the settings file; default: $GPUWARD_CONFIG, "
        "~/.config/gpuward/config.toml or /etc/gpuward/config.toml",
    )
    parser.add_argument(
        "--alive-file",
        type=Path,
        metavar="FILE",
        help="create or touch this file every 5 seconds, for a liveness probe",
    )
    arguments = parser.parse_args()
    try:
        config = load(_Config, arguments.config, aliases={})
        now = steady_clock()
        link = choose_link(config.collector, now)
        run_until_signalled(partial(_collect, config, link, now, arguments.alive_file))
    except (ConfigError, LinkRejectedError) as error:
        for line in str(error).splitlines():
            printable = "".join(filter(str.isprintable, line))
            print(f"{parser.prog}: {printable}", file=sys.stderr)
        raise SystemExit(_BAD_USAGE if isinstance(error, ConfigError) else _FAILED) from None


async def _collect(
    config: _Config, link: Link, now: Clock, alive_file: Path | None, stop: asyncio.Event
) -> None:
    """Run the polling loop and the link until `stop` is set, then send what is still queued."""
    settings = config.collector
    gpus = NvmlSource(watch_xids=settings.watch_xids, timeout_s=settings.driver_timeout)
    agent = Agent(settings, settings.state_dir or config.server.state_dir, gpus, link.publish, now)
    with first_error():
        async with asyncio.TaskGroup() as group:
            link_task = group.create_task(link.run(agent.answer))
            agent_task = group.create_task(agent.run())
            alive_task = group.create_task(keep_creating(alive_file)) if alive_file else None
            await stop.wait()
            if alive_task:
                alive_task.cancel()
            agent_task.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(link.flush(), _FLUSH_TIMEOUT_S)
            link_task.cancel()
