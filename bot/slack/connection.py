"""Checks the Slack tokens, and keeps a Socket Mode connection open."""

import asyncio
import logging
import time
from collections.abc import Callable

import aiohttp

from bot.config import SlackSettings
from bot.slack.api import BAD_TOKEN, RateLimitedError, RefusedError, SlackApi, SlackError
from bot.slack.bolt import Socket, SocketApp
from collectors.common.backoff import next_delay_s
from collectors.common.settings import ConfigError

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 5.0
_FIRST_RETRY_S = 0.25
_MAX_RETRY_S = 15.0
_STABLE_AFTER_S = 2.0  # a socket that stays open this long resets the back-off
_DROPS_TO_REPORT = 5  # this many short-lived sockets in a row are logged as a warning


async def check_tokens(settings: SlackSettings, api: SlackApi) -> None:
    """Raise `ConfigError` if Slack rejects the bot token or the app token.

    Given a wrong app token, the SDK would retry forever without reporting it. Other failures are
    ignored, so that the bot can start during a Slack outage.
    """
    checks: dict[str, tuple[str, dict[str, str]]] = {"bot_token": ("auth.test", {})}
    if settings.app_token:
        app_token = {"app_token": settings.app_token.get_secret_value()}
        checks["app_token"] = ("apps.connections.open", app_token)
    for name, (method, arguments) in checks.items():
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await api.call(method, **arguments)
        except (SlackError, TimeoutError) as error:
            if isinstance(error, RefusedError) and error.code in BAD_TOKEN:
                raise ConfigError(
                    f"slack.{name}: Slack refused this token ({error.code}). "
                    "Copy it again from the app's settings page."
                ) from None


async def stay_connected(
    app: SocketApp,
    api: SlackApi,
    app_token: str,
    note_connected: Callable[[bool], None] = lambda _: None,
) -> None:
    """Keep a socket open until cancelled, and reconnect with back-off.

    Every attempt asks Slack for a new URL, because a URL works only once and soon expires.
    """
    socket: Socket | None = None
    delay_s = 0.0
    quick_drops = 0
    last_logged_error: str | None = None
    try:
        while True:
            # The old socket stays open while the new one connects, so that no command is lost when
            # Slack asks for a new connection.
            old_socket = socket
            retry_after_s = 0.0
            try:
                socket = await _open(app, api, app_token)
            except SlackError as error:
                socket = None
                if isinstance(error, RateLimitedError):
                    retry_after_s = error.seconds
                if str(error) != last_logged_error:
                    log.warning("Not connected to Slack, so commands will not work. %s", error)
                last_logged_error = str(error)
            if old_socket:
                await old_socket.close()
            if socket:
                if not old_socket:
                    log.info("Connected to Slack.")
                last_logged_error = None
                opened_at = time.monotonic()
                note_connected(True)
                await socket.wait_for_disconnect()
                note_connected(False)
                if time.monotonic() - opened_at >= _STABLE_AFTER_S:
                    delay_s, quick_drops = 0.0, 0
                else:
                    # A socket that closes at once, as when Socket Mode is off, counts as a failure.
                    quick_drops += 1
                    if quick_drops == _DROPS_TO_REPORT:
                        log.warning(
                            "Each Slack socket closes as soon as it opens, so commands will not "
                            "work. Check that the app's Socket Mode is on, and that any proxy "
                            "allows WebSockets."
                        )
            await asyncio.sleep(max(delay_s, retry_after_s))
            delay_s = next_delay_s(delay_s, first_s=_FIRST_RETRY_S, max_s=_MAX_RETRY_S)
    finally:
        if socket:
            await socket.close()
        await app.stop_answering()


async def _open(app: SocketApp, api: SlackApi, app_token: str) -> Socket:
    """Ask Slack for a socket URL and connect to it. Raises `SlackError`."""
    url = (await api.call("apps.connections.open", app_token=app_token))["url"]
    socket = Socket(app, app_token, url)
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            await socket.connect()
    except BaseException as error:
        await socket.close()
        if isinstance(error, aiohttp.ClientError | OSError):
            # Report only the error's type. Its text contains the URL, which is a credential.
            raise SlackError(f"The socket did not open ({type(error).__name__}).") from None
        raise
    return socket
