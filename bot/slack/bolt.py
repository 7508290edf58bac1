"""Bolt's app and socket, less the habits that do not suit a bot which must stay up."""

import asyncio
import logging
import os
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from slack_bolt.adapter.socket_mode.aiohttp import AsyncSocketModeHandler
from slack_bolt.async_app import AsyncApp
from slack_bolt.authorization import AuthorizeResult
from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.web.async_client import AsyncWebClient

from bot.slack.api import SlackApi, proxy_for

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # the SDK narrates every socket

_PING_S = 10.0
_WATCH_S = 0.25
_CLOSE_S = 1.0


class SocketApp(AsyncApp):
    """It only routes and acknowledges. It holds no token: every call goes through `SlackApi`."""

    def __init__(self, api: SlackApi) -> None:
        # With these set, perhaps for another program, Bolt would switch to OAuth.
        with _without_variables("SLACK_BOT_TOKEN", "SLACK_CLIENT_ID", "SLACK_CLIENT_SECRET"):
            super().__init__(
                name="gpuward",
                logger=log,
                client=AsyncWebClient(base_url=api.client.base_url, retry_handlers=[]),
                authorize=_authorize,
                request_verification_enabled=False,  # the socket is already authenticated
            )
        self._answering: set[asyncio.Task[None]] = set()

    def start_answering(self, answer: Coroutine[Any, Any, None]) -> None:
        """Bolt's own tasks cannot be stopped, and an answer may wait long for a cancel."""
        task = asyncio.create_task(answer)
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def stop_answering(self) -> None:
        await _cancel(*self._answering)


class Socket(SocketModeClient):
    """One connection. The SDK's would retry a spent address for ever, so this one never retries."""

    def __init__(self, app: SocketApp, app_token: str, url: str) -> None:
        super().__init__(app_token, logger=log, web_client=app.client, ping_interval=_PING_S)
        self.wss_uri, self.proxy = url, proxy_for(url)
        self.socket_mode_request_listeners.append(_Handler(app).handle)  # type: ignore[arg-type]
        self._spent = asyncio.Event()

    async def connect(self) -> None:
        self.current_session = await self.aiohttp_client_session.ws_connect(
            str(self.wss_uri), autoping=False, heartbeat=self.ping_interval, proxy=self.proxy
        )
        self.current_session_monitor = asyncio.create_task(self.monitor_current_session())
        self.message_receiver = asyncio.create_task(self.receive_messages())

    async def connect_to_new_endpoint(self, force: bool = False) -> None:
        self._spent.set()

    async def until_spent(self) -> None:
        """Returns when it is lost, or Slack asks for a new one."""
        while not self._spent.is_set() and await self.is_connected():
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_S):
                    await self._spent.wait()

    async def close(self) -> None:
        """The SDK's leaves its tasks and session open if the other end does not say goodbye."""
        self.closed = True
        try:
            await _cancel(
                self.message_processor, self.current_session_monitor, self.message_receiver
            )
            if self.current_session:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CLOSE_S):
                        await self.current_session.close()
        finally:
            await self.aiohttp_client_session.close()


class _Handler(AsyncSocketModeHandler):
    """Bolt's dispatch, without the socket that it would make for itself."""

    def __init__(self, app: AsyncApp) -> None:
        self.app = app


async def _authorize() -> AuthorizeResult:
    # Bolt's own calls auth.test on the first command, and a 503 tells people to reinstall.
    return AuthorizeResult(enterprise_id=None, team_id=None)


async def _cancel(*tasks: asyncio.Future[Any] | None) -> None:
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)


@contextmanager
def _without_variables(*names: str) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
