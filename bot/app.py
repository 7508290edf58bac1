"""Builds the bot from its parts, and runs them together."""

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
from bot.delivery.outbox import NullReceiver, Outbox, Receiver
from bot.diagnosis.diagnoser import Diagnoser, HoldingReceiver
from bot.engine import Change, Engine
from bot.event_loop import BatchingSelector
from bot.feedback.keeper import CaseKeeper
from bot.health import Health
from bot.http.heartbeat import heartbeat_address, send_heartbeats
from bot.http.monitoring import monitoring_routes
from bot.http.server import listening
from bot.nats.access import bot_access
from bot.receivers.service import Receivers
from bot.reports.digest import Digest
from bot.slack.api import SlackApi, proxy_for
from bot.slack.connection import check_tokens, stay_connected
from bot.slack.directory import Directory
from bot.slack.listeners import Listeners
from bot.slack.pictures import ChartUploader
from bot.slack.sender import SlackSender
from bot.slack.services import SlackServices
from bot.store.opening import open_store
from bot.store.recording import Recorder
from bot.terminal.charts import save_chart
from bot.terminal.console import Console, operator
from collectors.agent import Agent
from collectors.common.service import first_error
from collectors.common.settings import ConfigError
from collectors.gpus.source import GpuSource, NvmlSource
from collectors.host.owners import user_name
from collectors.link.base import numbered
from collectors.schedulers.poller import JobPoller
from collectors.selection.base import NodeScope, Scope
from collectors.ssh.connection import Ssh
from collectors.ssh.hosts import expand_hosts, node_name
from collectors.ssh.watch import SshWatch

log = logging.getLogger(__name__)

Loop = Callable[[], Coroutine[Any, Any, None]]

_DRAIN_S = 2.0  # how long a stopping bot keeps trying to deliver messages
# A watch keeps no state, so what its receivers have not taken when it ends is lost.
_LAST_DRAIN_S = 15.0


@dataclass(frozen=True)
class Options:
    """The ways in which `serve`, `watch` and `demo` run the bot differently."""

    gpus: GpuSource | None = None  # replaces the NVIDIA driver
    scope: Scope | None = None  # replaces following every run on the node
    record: Path | None = None  # the file to which events are appended, for `gpuward replay`
    observer: Callable[[Change], None] | None = None  # called with each stored change
    takes_commands: bool = True
    # Only `serve` sets these three. A demo or a watch must not report the real bot as healthy, and
    # must not consume its events.
    heartbeat: bool = False
    reads_nats: bool = False
    sends_digest: bool = False


@dataclass(frozen=True)
class Bot:
    """A handle on a running bot."""

    bus: Bus
    commands: Commands
    jobs: JobPoller | None  # the scheduler's poller, if the bot's own collector is enabled


@asynccontextmanager
async def running(config: Config, options: Options | None = None) -> AsyncIterator[Bot]:
    """Run the bot and its own collector until the block ends. If any task fails, all stop."""
    options = options or Options()
    async with AsyncExitStack() as stack:
        store = stack.enter_context(open_store(config.server.state_dir))
        clock, record = steady_clock(), options.record
        recorder = stack.enter_context(closing(Recorder(record, clock()))) if record else None
        bus = Bus(Engine(config, clock(), store.load()), store, clock, recorder)
        if options.observer:
            bus.observers.append(options.observer)
        commands = Commands(bus)
        commands.save_chart = partial(save_chart, bus.engine)
        diagnoser = Diagnoser(bus)
        receivers = Receivers(bus, diagnoser.is_held)
        await stack.enter_async_context(receivers.running())
        health = Health(config, bus, store.messages, receivers)
        loops: list[Loop] = [bus.run, health.run]
        loops.append(partial(store.archive.run, clock, config.history.keep))
        if config.feedback.enabled:
            cases = stack.enter_context(closing(CaseKeeper(bus.engine)))
            bus.turn_observers.append(cases.observe_turn)
            bus.observers.append(cases.observe)
            loops.append(cases.run)
        if options.heartbeat and (url := heartbeat_address(config.server)):
            proxy = proxy_for(str(url.origin()))
            loops.append(
                partial(send_heartbeats, url, config.server.heartbeat_interval, health, proxy)
            )
        chat_commands = commands if options.takes_commands else None
        digest = Digest(bus)
        if options.sends_digest:
            loops.append(digest.run)
        receiver = await _receiver(bus, chat_commands, health, stack, loops, digest)
        bus.observers.append(diagnoser.observe)
        outbox = Outbox(store.messages, HoldingReceiver(receiver, diagnoser), bus.has_notices)
        loops += [diagnoser.run, outbox.run]
        agent = _collector(config, bus, health, options) if config.collector.enabled else None
        if agent:
            loops.append(agent.run)
        if config.ssh.hosts:
            loops.append(await _ssh_watch(config, bus, stack))
        monitoring = monitoring_routes(bus.engine, health)
        http = listening(config.server, bus, commands, operator(), monitoring)
        nats = _nats(config, bus) if options.reads_nats else nullcontext()
        with first_error():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(loop()) for loop in loops]
                try:
                    # The listeners close before the bus, so that it applies every accepted event.
                    async with http if options.takes_commands else nullcontext(), nats:
                        yield Bot(bus, commands, agent.jobs if agent else None)
                finally:
                    for task in tasks:
                        task.cancel()
        with suppress(TimeoutError):  # undelivered messages are sent at the next start
            await asyncio.wait_for(asyncio.gather(outbox.flush(), receivers.drain()), _DRAIN_S)
        if not options.takes_commands:
            with suppress(TimeoutError):
                await asyncio.wait_for(receivers.drain(), _LAST_DRAIN_S)


async def serve(
    config: Config, record: Path | None, selector: BatchingSelector, stop: asyncio.Event
) -> None:
    """Run `gpuward serve` until `stop` is set."""
    options = Options(record=record, heartbeat=True, reads_nats=True, sends_digest=True)
    async with running(config, options) as bot:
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
        if names := ", ".join(each.name for each in config.receivers):
            verb = "In shadow mode, no alerts go" if config.alerts.shadow else "Alerts also go"
            log.info("%s to these receivers: %s.", verb, names)
        await stop.wait()


def _collector(config: Config, bus: Bus, health: Health, options: Options) -> Agent:
    """The collector for the bot's own machine. It publishes straight to the bus."""
    polls = config.collector.poll_scheduler is not False
    settings = config.collector.model_copy(update={"poll_scheduler": polls})
    gpus = options.gpus or NvmlSource(
        watch_xids=settings.watch_xids, timeout_s=settings.driver_timeout
    )
    gpus = health.track_gpu_source(gpus)
    scope = options.scope or NodeScope(
        settings, bus.clock(), has_collector=bus.collectors.__contains__
    )
    # Many people may each run a bot on one login node, and none of them needs the whole queue.
    has_nodes = config.server.listen or config.ssh.hosts or bot_access(config)
    sole_user = None if has_nodes or config.collector.poll_scheduler else user_name(os.geteuid())
    agent = Agent(
        settings,
        config.server.state_dir,
        gpus,
        numbered(bus.publish),
        bus.clock,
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
    from bot.nats.listener import Listener  # imported late, because nats-py is optional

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
    # The list may include the bot's own machine, which already has a collector.
    hosts = [host for host in hosts if node_name(host) not in bus.collectors]
    ssh = await stack.enter_async_context(Ssh(config.ssh))
    watch = SshWatch(ssh, hosts, config.collector.interval, bus.publish, bus.clock)
    for node in watch.nodes:
        bus.attach(node, None)
    return watch.run


async def _receiver(
    bus: Bus,
    commands: Commands | None,
    health: Health,
    stack: AsyncExitStack,
    loops: list[Loop],
    digest: Digest,
) -> Receiver:
    """Set up Slack or the terminal, adding its tasks to `loops`. It takes `commands` if given."""
    config, messages = bus.engine.config, bus.store.messages
    settings = config.slack if commands else config.slack.model_copy(update={"app_token": None})
    if not settings.bot_token:
        if commands is None:
            return NullReceiver()
        console = Console(commands)
        loops.append(console.run)
        return console
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=15))
    api = SlackApi(settings, await stack.enter_async_context(session))
    await check_tokens(settings, api)
    directory = Directory(settings, api, bus.engine.board.links, config.runs)
    pictures = ChartUploader(api, messages, bus.engine)
    bus.observers.append(pictures.observe)
    loops.append(pictures.run)
    digest.add_chart = pictures.add_to_thread
    if commands and (app_token := settings.app_token):
        commands.chat = SlackServices(directory, pictures)
        app = Listeners(settings, api, directory, commands).app
        health.note_socket(False)
        token = app_token.get_secret_value()
        loops.append(partial(stay_connected, app, api, token, health.note_socket))
    return SlackSender(settings, api, directory, messages, shadow=config.alerts.shadow)
