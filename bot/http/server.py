"""Starts the HTTP listeners: always a Unix socket, and a TCP port if `server.listen` is set."""

import logging
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web
from pydantic import SecretStr

from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.config import ServerSettings, split_address
from bot.http.routes import ListenerAuth, make_app
from bot.http.sockets import short_name
from bot.http.tls import serving_context
from bot.ingest.sink import EventSink
from bot.store.tokens import stored_token
from collectors.common.settings import ConfigError

log = logging.getLogger(__name__)

_LISTEN_BACKLOG = 1024  # after a restart of the bot, every collector reconnects within seconds


@asynccontextmanager
async def listening(
    server: ServerSettings,
    bus: EventSink,
    commands: Commands,
    operator: Caller,
    open_routes: Sequence[web.RouteDef] = (),
) -> AsyncIterator[None]:
    """Serve the HTTP API for the duration of the `async with` block.

    Commands on the Unix socket run as `operator`. Both listeners serve `open_routes` without a
    token. A token that is not configured is generated and kept in the state folder.
    """

    def token(configured: SecretStr | None, name: str) -> str:
        return configured.get_secret_value() if configured else stored_token(server.state_dir, name)

    async with AsyncExitStack() as stack:
        private = make_app(bus, commands, ListenerAuth(operator))
        private.add_routes(open_routes)
        await stack.enter_async_context(on_socket(private, server.socket_path))
        if server.listen:
            remote = Caller("an admin at a remote terminal", admin=True)
            admin_token = token(server.admin_token, "admin_token")
            auth = ListenerAuth(remote, admin_token, token(server.token, "token"))
            if auth.token == auth.admin_token:
                log.warning("server.token is also the admin token: any node can cancel any run.")
            app = make_app(bus, commands, auth)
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
    """Serve `app` on a Unix socket to which only the bot's own user and root can connect.

    The caller must hold the state folder's lock. An existing socket is then a dead bot's, and is
    safe to replace.
    """
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with short_name(path) as name:
        listener.bind(name)
    path.chmod(0o600)  # this must precede listening, because anyone who can connect is an admin
    try:
        async with _running(app) as runner:
            await web.SockSite(runner, listener).start()
            yield
    finally:
        with suppress(OSError):  # the file system may have become read-only
            path.unlink()


@asynccontextmanager
async def on_port(
    app: web.Application, address: str, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    """Serve `app` on a `HOST:PORT` address. Raises `ConfigError` if it cannot listen there."""
    # Raise the limit on open files. Each collector holds a socket, and the usual soft limit is
    # only 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    host, port = split_address(address)
    async with _running(app) as runner:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=_LISTEN_BACKLOG).start()
        except OSError as error:
            raise ConfigError(
                f"server.listen: cannot listen on {address}: {error.strerror}. Choose another."
            ) from None
        yield
