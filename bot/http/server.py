"""Listening: always on a private Unix socket, and on a port if one is set."""

import logging
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web
from pydantic import SecretStr

from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.config import ServerSettings, split_address
from bot.http.routes import Door, make_app
from bot.http.sockets import short_name
from bot.http.tls import serving_context
from bot.store.tokens import stored_token
from collectors.settings import ConfigError

log = logging.getLogger(__name__)

_WAITING_CONNECTIONS = 1024  # after a restart, every node calls within seconds


@asynccontextmanager
async def listening(
    server: ServerSettings,
    bus: Bus,
    commands: Commands,
    operator: Caller,
    open_routes: Sequence[web.RouteDef] = (),
) -> AsyncIterator[None]:
    def token(given: SecretStr | None, name: str) -> str:
        return given.get_secret_value() if given else stored_token(server.state_dir, name)

    async with AsyncExitStack() as stack:
        private = make_app(bus, commands, Door(operator))
        private.add_routes(open_routes)
        await stack.enter_async_context(on_socket(private, server.socket_path))
        if server.listen:
            remote = Caller("an admin at a remote terminal", admin=True)
            admin_token = token(server.admin_token, "admin_token")
            door = Door(remote, admin_token, token(server.token, "token"))
            if door.token == door.admin_token:
                log.warning("server.token is also the admin token: any node can cancel any run.")
            app = make_app(bus, commands, door)
            app.add_routes(open_routes)
            await stack.enter_async_context(on_port(app, server.listen, serving_context(server)))
        yield


@asynccontextmanager
async def _running(app: web.Application) -> AsyncIterator[web.AppRunner]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5, handler_cancellation=True)
    await runner.setup()
    try:
        yield runner
    finally:
        await runner.cleanup()


@asynccontextmanager
async def on_socket(app: web.Application, path: Path) -> AsyncIterator[None]:
    """The caller holds the state folder's lock, so a socket found there is a dead bot's."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with short_name(path) as name:
        listener.bind(name)
    path.chmod(0o600)  # before it listens: whoever can connect is an admin
    try:
        async with _running(app) as runner:
            await web.SockSite(runner, listener).start()
            yield
    finally:
        with suppress(OSError):  # the disk may have turned read-only
            path.unlink()


@asynccontextmanager
async def on_port(
    app: web.Application, address: str, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    # Each collector holds a socket, and the usual soft limit is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    host, port = split_address(address)
    async with _running(app) as runner:
        try:
            await web.TCPSite(
                runner, host, port, ssl_context=tls, backlog=_WAITING_CONNECTIONS
            ).start()
        except OSError as error:
            raise ConfigError(
                f"server.listen: cannot listen on {address}: {error.strerror}. Choose another."
            ) from None
        yield
