import asyncio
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
from bot.store.database import open_database
from bot.store.records import Store
from collectors.clock import steady_clock
from collectors.config import CollectorSettings
from collectors.link.websocket import WebSocketLink
from collectors.requests import Answer


class Hub:
    """The bot's bus and listeners, in this process."""

    def __init__(self, folder, port):
        self.folder, self.port, self.url = folder, port, f"http://127.0.0.1:{port}"
        self.events = []  # all that the engine was given
        self._stack = AsyncExitStack()

    async def start(self, sections=None, **server):
        own = {"listen": f"127.0.0.1:{self.port}", "token": "publish", "admin_token": "admin"}
        self.config = Config(server={"state_dir": self.folder} | own | server, **(sections or {}))
        store, clock = Store(self._stack.enter_context(open_database(self.folder))), steady_clock()
        self.bus = Bus(Engine(self.config, clock()), store, clock, self)
        operator = Caller("the test", admin=True)
        await self._stack.enter_async_context(
            listening(self.config.server, self.bus, Commands(self.bus), operator)
        )
        self.turning = asyncio.create_task(self.bus.run())
        self._stack.push_async_callback(cancel, self.turning)
        return self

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
        """Today's connections swallow all that is sent. New ones work."""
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
async def idle_hub(tmp_path, port):
    hub = Hub(tmp_path / "state", port)
    yield hub
    await hub.stop()


@pytest.fixture
async def hub(idle_hub):
    return await idle_hub.start()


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
        link = WebSocketLink(CollectorSettings(**given | settings), now or steady_clock(), ping_s)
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
