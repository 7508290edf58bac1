"""Fixtures for both ends of a link: a listening bot, and collectors that call it."""

import asyncio
import importlib.util
import logging
import shutil
import socket
import subprocess
from contextlib import AsyncExitStack, suppress

import pytest

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.config import Config
from bot.engine import Engine
from bot.http.server import listening
from bot.nats.access import bot_access
from bot.store.opening import open_store
from collectors.common.clock import steady_clock
from collectors.config import CollectorSettings
from collectors.link.choose import choose_link
from collectors.requests import Answer
from tests.support.nats import Servers
from tests.support.processes import until


class WatchedBus(Bus):
    """A bus that counts published events, and holds them while `may_publish` is clear."""

    published = 0

    async def publish(self, event):
        await self.may_publish.wait()
        await super().publish(event)
        self.published += 1


class Hub:
    """The bot's bus and listeners, in this process."""

    def __init__(self, folder, port, log):
        self._log = log
        self.folder, self.port, self.url = folder, port, f"http://127.0.0.1:{port}"
        self.events = []  # all that the engine was given
        self.applied = []  # those of them that it did not drop as repeats
        self.changes = []
        self.nats_url = None
        self.may_publish = asyncio.Event()
        self.may_publish.set()
        self._stack = AsyncExitStack()

    async def start(self, sections=None, remember=False, **server):
        own = {"listen": f"127.0.0.1:{self.port}", "token": "publish", "admin_token": "admin"}
        own |= {"state_dir": self.folder, "nats_url": self.nats_url}
        self.config = Config(server=own | server, **(sections or {}))
        store, clock = self._stack.enter_context(open_store(self.folder)), steady_clock()
        engine = Engine(self.config, clock(), store.load() if remember else None)
        self._watch(engine.cluster)
        self.bus = WatchedBus(engine, store, clock, self)
        self.bus.may_publish = self.may_publish
        self.bus.observers.append(self.changes.append)
        operator = Caller("the test", admin=True)
        await self._stack.enter_async_context(
            listening(self.config.server, self.bus, Commands(self.bus), operator)
        )
        self.turning = asyncio.create_task(self.bus.run())
        self._stack.push_async_callback(cancel, self.turning)
        if access := bot_access(self.config):
            from bot.nats.listener import Listener

            before = self._times_logged("Listening on")
            self.listener = asyncio.create_task(Listener(self.bus, access).run())
            self._stack.push_async_callback(cancel, self.listener)
            await until(
                lambda: self.listener.done() or self._times_logged("Listening on") > before, 60
            )
        return self

    def _times_logged(self, words):
        return self._log.text.count(words)

    def _watch(self, cluster):
        def apply(event, now, original=cluster.apply):
            if node := original(event, now):
                self.applied.append(event)
            return node

        cluster.apply = apply

    @property
    def published(self):
        return self.bus.published

    def applied_steps(self, node="gpu2"):
        return [each.step for each in self.applied if (each.type, each.node) == ("progress", node)]

    async def stop(self):
        await self._stack.aclose()

    def write(self, events):
        self.events += events

    def of_type(self, kind):
        return [event for event in self.events if event.type == kind]


class Cable:
    """A TCP relay that can go dead without closing, as a pulled cable does."""

    def __init__(self, port):
        self._port, self._generation, self._writers = port, 0, []

    async def start(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def pull(self):
        """Make the open connections swallow all that is sent. New connections work."""
        self._generation += 1

    def close(self):
        self._server.close()
        for writer in self._writers:
            writer.close()

    async def _relay(self, near_reader, near_writer):
        generation = self._generation
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [near_writer, far_writer]

        async def pump(reader, writer):
            with suppress(OSError):
                while data := await reader.read(65536):
                    if generation == self._generation:
                        writer.write(data)
            if generation == self._generation:
                writer.close()

        await asyncio.gather(pump(near_reader, far_writer), pump(far_reader, near_writer))


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


async def agree(request):
    return Answer(id=request.id)


@pytest.fixture
def port():
    # Bound but not listening: others are not given the port, and the bot can still take it.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
async def idle_hub(tmp_path, port, caplog):
    caplog.set_level(logging.INFO, "bot.nats")
    hub = Hub(tmp_path / "state", port, caplog)
    yield hub
    await hub.stop()


@pytest.fixture
async def hub(idle_hub):
    return await idle_hub.start()


@pytest.fixture
def servers(children, tmp_path_factory):
    if not importlib.util.find_spec("nats"):
        pytest.skip("needs nats-py")
    servers = Servers(children, tmp_path_factory.mktemp("nats"))
    yield servers
    servers.close()


@pytest.fixture
async def cable(port):
    cable = Cable(port)
    await cable.start()
    yield cable
    cable.close()


@pytest.fixture
async def dial(idle_hub):
    """Starts a link, whose `task` ends if it gives up."""
    tasks = []

    def start(answer=agree, now=None, ping_s=10, **settings):
        given = {"node": "gpu2", "bot_url": idle_hub.url, "token": "publish", "interval": 0.1}
        link = choose_link(CollectorSettings(**given | settings), now or steady_clock(), ping_s)
        link.task = asyncio.create_task(link.run(answer))
        tasks.append(link.task)
        return link

    yield start
    for task in tasks:
        await cancel(task)


@pytest.fixture
def certify(tmp_path):
    """Makes a self-signed certificate, and returns its file and its key's."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")

    def make(name="bot", valid_for="IP:127.0.0.1"):
        cert, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /CN={name} -addext subjectAltName={valid_for} -keyout {key} -out {cert}"
        )
        subprocess.run(command.split(), check=True, capture_output=True)
        return cert, key

    return make
