"""All the wiring."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from bot.bus import Bus
from bot.clock import steady_clock
from bot.commands.router import Commands
from bot.config import Config
from bot.delivery.outbox import Chat, Outbox
from bot.engine import Engine
from bot.http.server import listening
from bot.slack.api import SlackApi
from bot.slack.connection import check_tokens, stay_connected
from bot.slack.directory import Directory
from bot.slack.listeners import Listeners
from bot.slack.sender import SlackSender
from bot.store.database import open_database
from bot.store.recording import Recorder
from bot.store.records import Store
from bot.terminal.console import Console, operator
from collectors.agent import Agent
from collectors.gpus.source import GpuSource, NvmlSource

log = logging.getLogger(__name__)

Job = Callable[[], Coroutine[Any, Any, None]]

_DRAIN_S = 2.0


@dataclass(frozen=True)
class Bot:
    bus: Bus
    commands: Commands


@asynccontextmanager
async def running(
    config: Config, gpus: GpuSource | None = None, record: Path | None = None
) -> AsyncIterator[Bot]:
    """The bot and its own collector, for as long as the block lasts. If a part dies, all do."""
    async with AsyncExitStack() as stack:
        store = Store(stack.enter_context(open_database(config.server.state_dir)))
        clock = steady_clock()
        recorder = stack.enter_context(closing(Recorder(record, clock()))) if record else None
        bus = Bus(Engine(config, clock(), store.load()), store, clock, recorder)
        commands = Commands(bus)
        jobs: list[Job] = [bus.run]
        if config.slack.bot_token:
            chat = await _slack(config, store, commands, stack, jobs)
        else:
            chat = console = Console(commands)
            jobs.append(console.run)
        outbox = Outbox(store.messages, chat, bus.has_notices)
        jobs.append(outbox.run)
        if config.collector.enabled:
            jobs.append(_collector(config, bus, gpus).run)
        await stack.enter_async_context(listening(config.server, bus, commands, operator()))

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job()) for job in jobs]
            try:
                yield Bot(bus, commands)
            finally:
                for task in tasks:
                    task.cancel()
        with suppress(TimeoutError):  # what is left is sent at the next start
            await asyncio.wait_for(outbox.flush(), _DRAIN_S)


async def serve(config: Config, record: Path | None, stop: asyncio.Event) -> None:
    async with running(config, record=record):
        watching = f"Watching {config.collector.node}." if config.collector.enabled else "Started."
        if not config.slack.bot_token:
            log.info("%s With no Slack tokens, alerts print here. Type /gpus or /cancel.", watching)
        elif not config.slack.app_token:
            log.info("%s With no slack.app_token, Slack gets alerts but no commands.", watching)
        else:
            log.info("%s Alerts go to %s.", watching, config.slack.channel)
        await stop.wait()


def _collector(config: Config, bus: Bus, gpus: GpuSource | None) -> Agent:
    settings = config.collector
    gpus = gpus or NvmlSource(watch_xids=settings.watch_xids, timeout_s=settings.driver_timeout)
    agent = Agent(settings, config.server.state_dir, gpus, bus.publish, bus.clock)
    bus.attach(settings.node, agent.answer)
    return agent


async def _slack(
    config: Config, store: Store, commands: Commands, stack: AsyncExitStack, jobs: list[Job]
) -> Chat:
    settings = config.slack
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=15))
    api = SlackApi(settings, await stack.enter_async_context(session))
    await check_tokens(settings, api)
    directory = Directory(settings, api)
    if app_token := settings.app_token:
        app = Listeners(settings, api, directory, commands).app
        jobs.append(lambda: stay_connected(app, api, app_token.get_secret_value()))
    return SlackSender(settings, api, directory, store.messages)
