"""Checking the tokens, and keeping a Socket Mode connection open."""

import asyncio
import logging
import time
from contextlib import suppress

from slack_bolt.adapter.socket_mode.aiohttp import AsyncSocketModeHandler
from slack_bolt.async_app import AsyncApp

from bot.config import SlackSettings
from bot.slack.api import (
    BAD_TOKEN,
    RateLimitedError,
    RefusedError,
    SlackApi,
    SlackError,
    proxy_for,
)
from collectors.settings import ConfigError

log = logging.getLogger(__name__)

_CONNECT_S = 5.0
_SDK_RECONNECT_S = 3.0
_LONGEST_RETRY_S = 15.0


async def check_tokens(settings: SlackSettings, api: SlackApi) -> None:
    """With a wrong app token the SDK would loop in silence. An outage is no reason not to start."""
    checks: dict[str, tuple[str, dict[str, str]]] = {"bot_token": ("auth.test", {})}
    if settings.app_token:
        app_token = {"app_token": settings.app_token.get_secret_value()}
        checks["app_token"] = ("apps.connections.open", app_token)
    for name, (method, arguments) in checks.items():
        try:
            await asyncio.wait_for(api.call(method, **arguments), _CONNECT_S)
        except (SlackError, TimeoutError) as error:
            if isinstance(error, RefusedError) and error.code in BAD_TOKEN:
                raise ConfigError(
                    f"slack.{name}: Slack refused it ({error.code}). "
                    "Copy it again from the app's settings page."
                ) from None


async def stay_connected(app: AsyncApp, api: SlackApi, app_token: str) -> None:
    """After a failed handshake the SDK retries a spent address for ever, so it is rebuilt."""
    delay_s, complained = 0.5, False
    while True:
        try:
            url = (await api.call("apps.connections.open", app_token=app_token))["url"]
            await _hold(app, app_token, url)
            delay_s, complained = 0.5, False
        except RateLimitedError as limit:
            delay_s = limit.seconds
        except (SlackError, TimeoutError) as error:
            delay_s = min(_LONGEST_RETRY_S, 2 * delay_s)
            if not complained:
                reason = str(error) or "Its socket did not open."
                log.warning("Not connected to Slack, so commands will not work. %s", reason)
            complained = True
        await asyncio.sleep(delay_s)


async def _hold(app: AsyncApp, app_token: str, url: str) -> None:
    """Returns once the connection is lost, and the SDK has not mended it by itself."""
    handler = AsyncSocketModeHandler(app, app_token)
    handler.client.wss_uri, handler.client.proxy = url, proxy_for(url)
    try:
        await asyncio.wait_for(handler.client.connect(), _CONNECT_S)  # type: ignore[no-untyped-call]
        log.info("Connected to Slack.")
        connected_at = time.monotonic()
        while time.monotonic() - connected_at < _SDK_RECONNECT_S:
            await asyncio.sleep(0.5)
            if await handler.client.is_connected():
                connected_at = time.monotonic()
    finally:
        with suppress(Exception):
            await asyncio.wait_for(handler.client.close(), 2)  # type: ignore[no-untyped-call]
