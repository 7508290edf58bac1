"""Asks the bot on this machine which sources its collectors keep failing to read."""

from collections.abc import AsyncIterator

import aiohttp

from bot.config import Config
from bot.doctor.result import Result, note, problem
from bot.http.sockets import short_name
from collectors.host.lanes import in_thread

_ANSWER_S = 10.0
_MAX_SHOWN = 10
_FIX = "That node's collector logs the details, and `/gpus RUN` names a run's files."


async def check_sources(config: Config) -> AsyncIterator[Result]:
    """Yield a result for each failing source. It is a problem if it makes the bot unhealthy."""
    path = config.server.socket_path
    try:
        await in_thread(path.stat)
        with short_name(path) as name:
            connector, timeout = aiohttp.UnixConnector(name), aiohttp.ClientTimeout(_ANSWER_S)
            async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
                response = await session.get("http://bot/v1/sources", raise_for_status=True)
                answer = await response.json()
    except (OSError, aiohttp.ClientError):
        return  # the `bot` check reports a bot that is absent or does not answer
    result, failing = problem if answer["serious"] else note, answer["failing"]
    for each in failing[:_MAX_SHOWN]:
        yield result("sources", each["text"], _FIX)
    if len(failing) > _MAX_SHOWN:
        yield result("sources", f"{len(failing) - _MAX_SHOWN:,} more keep failing.", _FIX)
