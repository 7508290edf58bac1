"""All the wiring."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from bot.bus import Bus
from bot.clock import steady_clock
from bot.commands.router import Commands
from bot.config import Config
from bot.delivery.outbox import Chat, Nowhere, Outbox
from bot.dozing import DozingSelector
from bot.engine import Change, Engine
from bot.health import Health
from bot.http.heartbeat import beat, heartbeat_address
from bot.http.monitoring import monitoring_routes
from bot.http.server import listening
from bot.nats.access import bot_access
from bot.slack.api import SlackApi, proxy_for
from bot.slack.connection import check_tokens, stay_connected
from bot.slack.directory import Directory
from bot.slack.listeners import Listeners
from bot.slack.pictures import Pictures
from bot.slack.sender import SlackSender
from bot.slack.services import SlackServices
from bot.store.opening import open_store
from bot.store.recording import Recorder
from bot.terminal.console import Console, operator
from bot.terminal.pictures import save_chart
from collectors.agent import Agent
from collectors.gpus.source import GpuSource, NvmlSource
from collectors.host.owners import user_name
from collectors.jobs import JobWatch
from collectors.link.base import numbered
from collectors.scope import Scope, WholeNode
from collectors.service import first_error
from collectors.settings import ConfigError
from collectors.ssh.connection import Ssh
from collectors.ssh.hosts import expand_hosts, node_name
from collectors.ssh.watch import SshWatch

log = logging.getLogger(__name__)

Loop = Callable[[], Coroutine[Any, Any, None]]

_DRAIN_S = 2.0


@dataclass(frozen=True)
class Options:
    gpus: GpuSource | None = None  # instead of the driver
    scope: Scope | None = None  # instead of the whole node
    record: Path | None = None
    observer: Callable[[Change], None] | None = None
    takes_commands: bool = True
    heartbeat: bool = False  # a demo or a watch must not vouch for the real bot
    reads_nats: bool = False  # nor take its events


@dataclass(frozen=True)
class Bot:
    bus: Bus
    commands: Commands
    jobs: JobWatch | None


@asynccontextmanager
async def running(config: Config, options: Options | None = None) -> AsyncIterator[Bot]:
    """The bot and its own collector, for as long as the block lasts. If a part dies, all do."""
    options = options or Options()
    async with AsyncExitStack() as stack:
        store = stack.enter_context(open_store(config.server.state_dir))
        clock, record = steady_clock(), options.record
        recorder = stack.enter_context(closing(Recorder(record, clock()))) if record else None
        bus = Bus(Engine(config, clock(), store.load()), store, clock, recorder)
        bus.observers += filter(None, [options.observer])
        commands = Commands(bus)
        commands.save_chart = partial(save_chart, bus.engine)
        health = Health(config, bus, store.messages)
        loops: list[Loop] = [bus.run, health.run]
        if options.heartbeat and (url := heartbeat_address(config.server)):
            proxy = proxy_for(str(url.origin()))
            loops.append(partial(beat, url, config.server.heartbeat_interval, health, proxy))
        chat = await _chat(bus, commands if options.takes_commands else None, health, stack, loops)
        outbox = Outbox(store.messages, chat, bus.has_notices)
        loops.append(outbox.run)
        agent = _collector(config, bus, health, options) if config.collector.enabled else None
        loops += [agent.run] if agent else []
        if config.ssh.hosts:
            loops.append(await _ssh_watch(config, bus, stack))
        monitoring = monitoring_routes(bus.engine, health)
        doors = listening(config.server, bus, commands, operator(), monitoring)
        nats = _nats(config, bus) if options.reads_nats else nullcontext()
        with first_error():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(loop()) for loop in loops]
                try:
                    # Closed first, so that the bus still takes in whatever was accepted.
                    async with doors if options.takes_commands else nullcontext(), nats:
                        yield Bot(bus, commands, agent.jobs if agent else None)
                finally:
                    for task in tasks:
                        task.cancel()
        with suppress(TimeoutError):  # what is left is sent at the next start
            await asyncio.wait_for(outbox.flush(), _DRAIN_S)


async def serve(
    config: Config, record: Path | None, selector: DozingSelector, stop: asyncio.Event
) -> None:
    async with running(config, Options(record=record, heartbeat=True, reads_nats=True)) as bot:
        selector.collectors = bot.bus.collectors
        watching = f"Watching {config.collector.node}." if config.collector.enabled else "Started."
        if not config.slack.bot_token:
            log.info("%s With no Slack tokens, alerts print here. Type /gpus or /cancel.", watching)
        elif not config.slack.app_token:
            log.info("%s With no slack.app_token, Slack gets alerts but no commands.", watching)
        else:
            log.info("%s Alerts go to %s.", watching, config.slack.channel)
        if config.alerts.shadow:
            log.info("In shadow mode: alerts go to the first admin, and nothing is cancelled.")
        await stop.wait()


def _collector(config: Config, bus: Bus, health: Health, options: Options) -> Agent:
    polls = config.collector.poll_scheduler is not False
    settings = config.collector.model_copy(update={"poll_scheduler": polls})
    gpus = options.gpus or NvmlSource(
        watch_xids=settings.watch_xids, timeout_s=settings.driver_timeout
    )
    gpus = health.watched(gpus)
    scope = options.scope or WholeNode(
        settings, bus.clock(), has_collector=bus.collectors.__contains__
    )
    # Many people may each run a bot on one login node, and none of them needs the whole queue.
    has_nodes = config.server.listen or config.ssh.hosts or bot_access(config)
    sole_user = None if has_nodes or config.collector.poll_scheduler else user_name(os.geteuid())
    agent = Agent(
        *(settings, config.server.state_dir, gpus, numbered(bus.publish), bus.clock),
        scope=scope,
        ssh=config.ssh,
        sole_user=sole_user,
    )
    bus.attach(settings.node, agent.answer)
    return agent


@asynccontextmanager
async def _nats(config: Config, bus: Bus) -> AsyncIterator[None]:
    if (access := bot_access(config)) is None:
        yield
        return
    from bot.nats.listener import Listener  # nats-py is an extra

    with first_error():
        async with asyncio.TaskGroup() as group:
            listening = group.create_task(Listener(bus, access).run())
            yield
            listening.cancel()


async def _ssh_watch(config: Config, bus: Bus, stack: AsyncExitStack) -> Loop:
    try:
        hosts = expand_hosts(config.ssh.hosts)
    except ValueError as error:
        raise ConfigError(f"ssh.hosts: {error}") from None
    hosts = [host for host in hosts if node_name(host) not in bus.collectors]  # our own machine
    ssh = await stack.enter_async_context(Ssh(config.ssh))
    watch = SshWatch(ssh, hosts, config.collector.interval, bus.publish, bus.clock)
    for node in watch.nodes:
        bus.attach(node, None)
    return watch.run


async def _chat(
    bus: Bus,
    commands: Commands | None,
    health: Health,
    stack: AsyncExitStack,
    loops: list[Loop],
) -> Chat:
    """Without `commands`, it only tells."""
    config, messages = bus.engine.config, bus.store.messages
    settings = config.slack if commands else config.slack.model_copy(update={"app_token": None})
    if not settings.bot_token:
        if commands is None:
            return Nowhere()
        console = Console(commands)
        loops.append(console.run)
        return console
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=15))
    api = SlackApi(settings, await stack.enter_async_context(session))
    await check_tokens(settings, api)
    directory = Directory(settings, api, bus.engine.board.links, config.runs)
    pictures = Pictures(api, messages, bus.engine)
    bus.observers.append(pictures.observe)
    loops.append(pictures.run)
    if commands and (app_token := settings.app_token):
        commands.chat = SlackServices(directory, pictures)
        app = Listeners(settings, api, directory, commands).app
        health.note_socket(False)
        token = app_token.get_secret_value()
        loops.append(partial(stay_connected, app, api, token, health.note_socket))
    return SlackSender(settings, api, directory, messages, shadow=config.alerts.shadow)
