"""Checks a collector's link to its bot, and the health of the bot on this machine."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator

import aiohttp
from yarl import URL

from bot.config import Config, split_address
from bot.doctor.result import Result, note, ok, problem, problem_from
from bot.http.client import BotError, NoBotError, connect
from bot.nats.access import bot_access, has_own_settings
from collectors.config import CollectorSettings
from collectors.host.lanes import in_thread
from collectors.link import frames
from collectors.link.nats.access import collector_access
from collectors.link.tls import certificate_error_text, client_context

_ANSWER_S = 10.0  # how long to wait for the bot to answer
_CHECK_ADDRESS = "Check that collector.bot_url is the bot's server.listen"
# By the name of the bot's health check. The checks that are not listed here concern Slack.
_HEALTH_FIXES = {
    "engine": "Restart the bot.",
    "state": "Free some space in the state folder, and check its permissions.",
    "collector": "See whether `nvidia-smi` and `ps` answer.",
    "nodes": "Run `gpuward doctor` on a node, or list a retired node in runs.ignore_nodes.",
    "sources": "The `sources` lines of this report name the nodes and runs.",
    "receivers": "Run `gpuward doctor --send-test`, and read its `receiver` lines.",
}


async def check_nats(config: Config) -> AsyncIterator[Result]:
    """Check NATS as the bot, as a collector, or as both, according to the settings.

    The bot's check runs only if the server has NATS settings of its own. Otherwise the file may
    belong to a node, whose credentials need not allow it to inspect the stream.
    """
    server, collector = config.server, config.collector
    if (access := bot_access(config)) is None:
        return
    from bot.doctor import nats  # imported late, because nats-py is an optional dependency

    if has_own_settings(server):
        async for result in nats.check_as_bot(access):
            yield result
    if collector.uses_nats:
        async for result in nats.check_as_collector(collector_access(collector), collector.node):
            yield result


async def check_link(config: Config) -> AsyncIterator[Result]:
    """Check that a remote collector can reach its bot by WebSocket, and that its token works."""
    if not (url := config.collector.bot_url) or config.collector.uses_nats:
        return
    secure = URL(url).scheme in ("https", "wss")
    try:
        async with asyncio.timeout(_ANSWER_S):
            is_bot = await _answers_as_bot(config.collector, URL(url), secure=secure)
    except (aiohttp.ClientError, OSError) as error:
        yield _link_problem(url, error, secure=secure)
        return
    if not is_bot:
        yield problem("link", f"{url} answers, but is not a gpuward bot.", f"{_CHECK_ADDRESS}.")
    else:
        trusted = ", and its certificate is trusted" if secure else ""
        yield ok("link", f"The bot at {url} accepts collector.token{trusted}.")


async def _answers_as_bot(settings: CollectorSettings, url: URL, *, secure: bool) -> bool:
    """Open a link, and return whether the other end behaves like a gpuward bot.

    The probe sends a ping, because a hello would claim the node's name. A bot answers `Refused`
    to any first frame that is not a hello.
    """
    assert settings.token
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(
            url.with_path(url.path.rstrip("/") + frames.PATH),
            headers={"Authorization": f"Bearer {settings.token.get_secret_value()}"},
            ssl=client_context(settings.ca_file) if secure else True,
            timeout=aiohttp.ClientWSTimeout(ws_close=1),
        ) as link,
    ):
        await link.send_str(frames.Ping(sent=0).model_dump_json())
        answer = await link.receive()
    is_text = answer.type is aiohttp.WSMsgType.TEXT
    return is_text and isinstance(frames.parse_frame(answer.data), frames.Refused)


def _link_problem(url: str, error: Exception, *, secure: bool) -> Result:
    """Return the cause and the fix for a failed connection to the bot."""
    reason = "no answer"
    fix = f"{_CHECK_ADDRESS}, and that no firewall is in the way. Collectors use no HTTP proxy."
    match error:
        case aiohttp.WSServerHandshakeError(status=401):
            fix = "Set it to the bot's server.token, or to the file `token` in its state folder."
            return problem("link", f"The bot at {url} refused collector.token.", fix)
        case aiohttp.ClientConnectorCertificateError():
            return problem_from("link", certificate_error_text(url, error.certificate_error))
        case aiohttp.WSServerHandshakeError():
            reason = f"HTTP {error.status}"
            fix = f"{_CHECK_ADDRESS}, and that a reverse proxy passes WebSockets on."
        case aiohttp.ClientSSLError():
            reason, fix = "TLS failed", "If the bot has no server.tls_cert, use http://."
        case aiohttp.ClientConnectorError():
            # A failed name lookup has a negative errno, which `os.strerror` does not know.
            if error.errno and error.errno > 0:
                reason = os.strerror(error.errno)
            elif error.strerror:
                reason = error.strerror
        case aiohttp.ServerDisconnectedError() | aiohttp.ClientOSError() if not secure:
            reason = "it closed the connection"
            fix = "If the bot has a server.tls_cert, use https://."
    return problem("link", f"Cannot reach the bot at {url}: {reason}.", fix)


async def check_bot(config: Config) -> AsyncIterator[Result]:
    """Check the health of the bot on this machine. If none is running, check its port instead."""
    server = config.server
    try:
        await in_thread(server.socket_path.stat)
        async with connect(server) as bot:
            problems = await bot.problems(_ANSWER_S)
    except PermissionError:
        text = "Cannot check for a running bot, since another account owns the state folder."
        yield note("bot", text, "Run `gpuward doctor` as that account.")
    except (OSError, NoBotError):
        if not config.collector.bot_url:
            yield note("bot", "None is running here.", "Start it with `gpuward serve`.")
            if address := server.listen:
                yield await in_thread(lambda: _check_port(address))
    except BotError:
        yield problem("bot", "It is running here, but does not answer.", "Restart it.")
    else:
        for check, reason in problems.items():
            fix = _HEALTH_FIXES.get(check, "The bot's log shows what Slack answered.")
            yield problem("bot", f"It is running here, but is unhealthy. {reason}", fix)
        if not problems:
            yield ok("bot", "It is running here, and is healthy.")


def _check_port(address: str) -> Result:
    """Check that the bot could listen on `address`.

    The socket is bound but never listens, so a bot that starts meanwhile can still take the port.
    """
    try:
        family, kind, _, _, socket_address = socket.getaddrinfo(
            *split_address(address), type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(socket_address)
    except OSError as error:
        text = f"Cannot listen on {address}: {error.strerror}."
        return problem("listen", text, "Set server.listen to a free port of this machine.")
    return ok("listen", f"{address} is free.")
