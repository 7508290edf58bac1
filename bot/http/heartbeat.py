"""Telling an outside service that the bot works, so that its silence reaches someone."""

import asyncio
import logging

import aiohttp
from yarl import URL

from bot.config import ServerSettings
from bot.health import PATIENCE_S, Health
from collectors.settings import ConfigError

log = logging.getLogger(__name__)

_TIMEOUT_S = 10


def heartbeat_address(server: ServerSettings) -> URL | None:
    """It holds a secret, so it goes into no message."""
    if server.heartbeat_url is None:
        return None
    try:
        url = URL(server.heartbeat_url.get_secret_value())
        url.origin()
    except ValueError:
        raise ConfigError("server.heartbeat_url: its host or port is not valid.") from None
    return url


async def beat(url: URL, interval_s: float, health: Health, proxy: str | None) -> None:
    # Every bot starts healthy, and one that crashes after each start must not seem alive.
    wait_s, failing = min(interval_s, 2 * PATIENCE_S), False
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_S)
    async with aiohttp.ClientSession(timeout=timeout, proxy=proxy) as session:
        while True:
            await asyncio.sleep(wait_s)
            wait_s = interval_s
            if health.problems():
                continue
            failure = await _call(session, url)
            if failure and not failing:
                log.warning("Calling server.heartbeat_url failed (%s). Trying again.", failure)
            elif failing and not failure:
                log.info("server.heartbeat_url answers again.")
            failing = failure is not None


async def _call(session: aiohttp.ClientSession, url: URL) -> str | None:
    """Why it failed, if it did. An error's own text may hold the address."""
    try:
        async with session.get(url) as response:
            return None if response.ok else f"status {response.status}"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return type(error).__name__
