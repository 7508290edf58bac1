"""A collector's link to its bot, and the bot on this machine."""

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
from collectors.link.tls import distrust, trusting

_ANSWER_S = 10.0
_CHECK_ADDRESS = "Check that collector.bot_url is the bot's server.listen"
_HEALTH_MENDS = {
    "engine": "Restart it.",
    "state": "Make room in the state folder, and check its rights.",
    "collector": "See whether `nvidia-smi` and `ps` answer.",
    "nodes": "Run `gpuward doctor` on a node, or list a retired one in runs.ignore_nodes.",
}


async def check_nats(config: Config) -> AsyncIterator[Result]:
    """A file with only a collector's settings may be a node's, which may not see the stream."""
    server, collector = config.server, config.collector
    if (access := bot_access(config)) is None:
        return
    from bot.doctor import nats  # nats-py is an extra

    if has_own_settings(server):
        async for result in nats.check_as_bot(access):
            yield result
    if collector.uses_nats:
        async for result in nats.check_as_collector(collector_access(collector), collector.node):
            yield result


async def check_link(config: Config) -> AsyncIterator[Result]:
    if not (url := config.collector.bot_url) or config.collector.uses_nats:
        return
    secure = URL(url).scheme in ("https", "wss")
    try:
        async with asyncio.timeout(_ANSWER_S):
            is_bot = await _knock(config.collector, URL(url), secure=secure)
    except (aiohttp.ClientError, OSError) as error:
        yield _link_problem(url, error, secure=secure)
        return
    if not is_bot:
        yield problem("link", f"{url} does not answer as a bot does.", f"{_CHECK_ADDRESS}.")
    else:
        trusted = ", and its certificate is trusted" if secure else ""
        yield ok("link", f"The bot at {url} accepts collector.token{trusted}.")


async def _knock(settings: CollectorSettings, url: URL, *, secure: bool) -> bool:
    """It sends no hello, which would claim the node's name. A bot refuses any other opening."""
    assert settings.token
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(
            url.with_path(url.path.rstrip("/") + frames.PATH),
            headers={"Authorization": f"Bearer {settings.token.get_secret_value()}"},
            ssl=trusting(settings.ca_file) if secure else True,
            timeout=aiohttp.ClientWSTimeout(ws_close=1),
        ) as link,
    ):
        await link.send_str(frames.Ping(sent=0).model_dump_json())
        answer = await link.receive()
    is_text = answer.type is aiohttp.WSMsgType.TEXT
    return is_text and isinstance(frames.parse_frame(answer.data), frames.Refused)


def _link_problem(url: str, error: Exception, *, secure: bool) -> Result:
    reason = "no answer"
    mend = f"{_CHECK_ADDRESS}, and that no firewall is in the way. Collectors use no HTTP proxy."
    match error:
        case aiohttp.WSServerHandshakeError(status=401):
            mend = "Set it to the bot's server.token, or to the file `token` in its state folder."
            return problem("link", f"The bot at {url} refused collector.token.", mend)
        case aiohttp.ClientConnectorCertificateError():
            return problem_from("link", distrust(url, error.certificate_error))
        case aiohttp.WSServerHandshakeError():
            reason = f"HTTP {error.status}"
            mend = f"{_CHECK_ADDRESS}, and that a reverse proxy passes WebSockets on."
        case aiohttp.ClientSSLError():
            reason, mend = "TLS failed", "If the bot has no server.tls_cert, use http://."
        case aiohttp.ClientConnectorError():
            number = error.errno or 0
            reason = os.strerror(number) if number > 0 else error.strerror or reason
        case aiohttp.ServerDisconnectedError() | aiohttp.ClientOSError() if not secure:
            reason, mend = "it hung up", "If the bot has a server.tls_cert, use https://."
    return problem("link", f"Cannot reach the bot at {url}: {reason}.", mend)


async def check_bot(config: Config) -> AsyncIterator[Result]:
    server = config.server
    try:
        await in_thread(server.socket_path.stat)
        async with connect(server) as bot:
            problems = await bot.problems(_ANSWER_S)
    except PermissionError:
        text = "Whether one runs here is unchecked, since the state folder is another account's."
        yield note("bot", text, "Run `gpuward doctor` as that account.")
    except (OSError, NoBotError):
        if not config.collector.bot_url:
            yield note("bot", "None is running here.", "Start it with `gpuward serve`.")
            if address := server.listen:
                yield await in_thread(lambda: _port(address))
    except BotError:
        yield problem("bot", "It is running here, but does not answer.", "Restart it.")
    else:
        for check, reason in problems.items():
            mend = _HEALTH_MENDS.get(check, "Its log says what Slack answered.")
            yield problem("bot", f"It is running here, but is unhealthy. {reason}", mend)
        if not problems:
            yield ok("bot", "It is running here, and is healthy.")


def _port(address: str) -> Result:
    """Bound but never listening, so a bot that starts meanwhile can still take the port."""
    try:
        family, kind, _, _, where = socket.getaddrinfo(
            *split_address(address), type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(where)
    except OSError as error:
        text = f"Cannot listen on {address}: {error.strerror}."
        return problem("listen", text, "Set server.listen to a free port of this machine.")
    return ok("listen", f"{address} is free.")
