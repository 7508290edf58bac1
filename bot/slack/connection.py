"""Checking the tokens, and keeping a Socket Mode connection open."""

import asyncio
import logging
import time
from collections.abc import Callable

import aiohttp

from bot.config import SlackSettings
from bot.slack.api import BAD_TOKEN, RateLimitedError, RefusedError, SlackApi, SlackError
from bot.slack.bolt import Socket, SocketApp
from collectors.settings import ConfigError

log = logging.getLogger(__name__)

_CONNECT_S = 5.0
_FIRST_RETRY_S = 0.25
_STEADY_S = 2.0
_LONGEST_RETRY_S = 15.0
_DROPS_TO_REPORT = 5


async def check_tokens(settings: SlackSettings, api: SlackApi) -> None:
    """With a wrong app token the SDK would loop in silence. An outage is no reason not to start."""
    checks: dict[str, tuple[str, dict[str, str]]] = {"bot_token": ("auth.test", {})}
    if settings.app_token:
        app_token = {"app_token": settings.app_token.get_secret_value()}
        checks["app_token"] = ("apps.connections.open", app_token)
    for name, (method, arguments) in checks.items():
        try:
            async with asyncio.timeout(_CONNECT_S):
                await api.call(method, **arguments)
        except (SlackError, TimeoutError) as error:
            if isinstance(error, RefusedError) and error.code in BAD_TOKEN:
                raise ConfigError(
                    f"slack.{name}: Slack refused it ({error.code}). "
                    "Copy it again from the app's settings page."
                ) from None


async def stay_connected(
    app: SocketApp,
    api: SlackApi,
    app_token: str,
    note_connected: Callable[[bool], None] = lambda _: None,
) -> None:
    """Every attempt asks for a new address: each works once, and not for long."""
    socket: Socket | None = None
    delay_s, drops, complaint = 0.0, 0, None
    try:
        while True:
            # The old socket stays open meanwhile, so that a refresh loses no command.
            old, asked_s = socket, 0.0
            try:
                socket = await _open(app, api, app_token)
            except SlackError as error:
                socket = None
                asked_s = error.seconds if isinstance(error, RateLimitedError) else 0.0
                if str(error) != complaint:
                    log.warning("Not connected to Slack, so commands will not work. %s", error)
                complaint = str(error)
            if old:
                await old.close()
            if socket:
                if not old:
                    log.info("Connected to Slack.")
                complaint, opened_at = None, time.monotonic()
                note_connected(True)
                await socket.until_spent()
                note_connected(False)
                # One that Slack drops at once, as with Socket Mode turned off, is a failure.
                if time.monotonic() - opened_at >= _STEADY_S:
                    delay_s, drops = 0.0, 0
                elif (drops := drops + 1) == _DROPS_TO_REPORT:
                    log.warning(
                        "Slack drops each socket at once, so commands will not work. "
                        "Check that the app's Socket Mode is on, and any proxy."
                    )
            await asyncio.sleep(max(delay_s, asked_s))
            delay_s = min(_LONGEST_RETRY_S, max(_FIRST_RETRY_S, 2 * delay_s))
    finally:
        if socket:
            await socket.close()
        await app.stop_answering()


async def _open(app: SocketApp, api: SlackApi, app_token: str) -> Socket:
    url = (await api.call("apps.connections.open", app_token=app_token))["url"]
    socket = Socket(app, app_token, url)
    try:
        async with asyncio.timeout(_CONNECT_S):
            await socket.connect()
    except BaseException as error:
        await socket.close()
        if isinstance(error, aiohttp.ClientError | OSError):
            # The error's own text holds the address, which is a credential.
            raise SlackError(f"Its socket did not open ({type(error).__name__}).") from None
        raise
    return socket
