"""The outgoing heartbeat: a dead man's switch for the bot itself.

While the bot is healthy, it calls `server.heartbeat_url` regularly. The outside service at that
URL alerts someone when the calls stop.
"""

import asyncio
import logging

import aiohttp
from yarl import URL

from bot.config import ServerSettings
from bot.health import GRACE_S, Health
from collectors.common.settings import ConfigError

log = logging.getLogger(__name__)

_TIMEOUT_S = 10


def heartbeat_address(server: ServerSettings) -> URL | None:
    """Return `server.heartbeat_url` if it is set. Raises `ConfigError` if it is invalid.

    The URL contains a secret, so it must never appear in a message or a log.
    """
    if server.heartbeat_url is None:
        return None
    try:
        url = URL(server.heartbeat_url.get_secret_value())
        url.origin()  # raises if the host or the port is invalid
    except ValueError:
        raise ConfigError("server.heartbeat_url: its host or port is not valid.") from None
    return url


async def send_heartbeats(url: URL, interval_s: float, health: Health, proxy: str | None) -> None:
    """GET `url` every `interval_s` while all health checks pass, until cancelled."""
    # The first call is delayed too. Every bot is healthy at start-up, so an immediate call would
    # make a bot in a crash loop look alive.
    wait_s, failing = min(interval_s, 2 * GRACE_S), False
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
    """GET the URL. Returns None on success, or else a short reason.

    The reason omits an exception's message, which may contain the secret URL.
    """
    try:
        async with session.get(url) as response:
            return None if response.ok else f"status {response.status}"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return type(error).__name__
