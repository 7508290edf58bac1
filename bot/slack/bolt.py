"""Adapts Bolt's app and socket client, whose defaults do not suit a bot that must stay up."""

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
log.setLevel(logging.WARNING)  # the SDK logs every connection at INFO

_PING_INTERVAL_S = 10.0
_CONNECTION_CHECK_INTERVAL_S = 0.25
_CLOSE_TIMEOUT_S = 1.0


class SocketApp(AsyncApp):
    """A Bolt app that only routes and acknowledges Slack's requests.

    The app holds no token, because every Web API call goes through `SlackApi`.
    """

    def __init__(self, api: SlackApi) -> None:
        # Bolt would take a token from these variables, or switch to OAuth. They may be set for
        # another program.
        with _without_variables("SLACK_BOT_TOKEN", "SLACK_CLIENT_ID", "SLACK_CLIENT_SECRET"):
            super().__init__(
                name="gpuward",
                logger=log,
                client=AsyncWebClient(base_url=api.client.base_url, retry_handlers=[]),
                authorize=_authorize,
                request_verification_enabled=False,  # the socket is already authenticated
            )
        self._answer_tasks: set[asyncio.Task[None]] = set()

    def start_answering(self, answer: Coroutine[Any, Any, None]) -> None:
        """Run `answer` in a task that `stop_answering` can cancel.

        An answer may wait many minutes for a run to stop, and Bolt's own tasks cannot be cancelled.
        """
        task = asyncio.create_task(answer)
        self._answer_tasks.add(task)
        task.add_done_callback(self._answer_tasks.discard)

    async def stop_answering(self) -> None:
        """Cancel the answers in progress, and wait for their tasks to end."""
        await _cancel_tasks(*self._answer_tasks)


class Socket(SocketModeClient):
    """One Socket Mode connection, which never reconnects by itself.

    The SDK's client would retry an expired URL forever. `stay_connected` opens a new `Socket`.
    """

    def __init__(self, app: SocketApp, app_token: str, url: str) -> None:
        super().__init__(
            app_token, logger=log, web_client=app.client, ping_interval=_PING_INTERVAL_S
        )
        self.wss_uri, self.proxy = url, proxy_for(url)
        self.socket_mode_request_listeners.append(_Handler(app).handle)  # type: ignore[arg-type]
        self._needs_reconnect = asyncio.Event()

    async def connect(self) -> None:
        """Make one attempt to open the WebSocket, and start the tasks that read and monitor it."""
        self.current_session = await self.aiohttp_client_session.ws_connect(
            str(self.wss_uri), autoping=False, heartbeat=self.ping_interval, proxy=self.proxy
        )
        self.current_session_monitor = asyncio.create_task(self.monitor_current_session())
        self.message_receiver = asyncio.create_task(self.receive_messages())

    async def connect_to_new_endpoint(self, force: bool = False) -> None:
        """End `wait_for_disconnect`. The SDK calls this method when it wants a new connection."""
        self._needs_reconnect.set()

    async def wait_for_disconnect(self) -> None:
        """Wait until the connection is lost, or Slack asks for a new connection."""
        while not self._needs_reconnect.is_set() and await self.is_connected():
            with suppress(TimeoutError):
                async with asyncio.timeout(_CONNECTION_CHECK_INTERVAL_S):
                    await self._needs_reconnect.wait()

    async def close(self) -> None:
        """Close the connection, and end its tasks and its HTTP session.

        The SDK's `close` leaves those open if the other end does not finish the closing handshake.
        """
        self.closed = True
        try:
            await _cancel_tasks(
                self.message_processor, self.current_session_monitor, self.message_receiver
            )
            if self.current_session:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                        await self.current_session.close()
        finally:
            await self.aiohttp_client_session.close()


class _Handler(AsyncSocketModeHandler):
    """Bolt's request dispatcher, without the socket client that its constructor would create."""

    def __init__(self, app: AsyncApp) -> None:
        self.app = app


async def _authorize() -> AuthorizeResult:
    """Authorise every request without calling Slack.

    Bolt's default calls auth.test on the first command. If that call gets a 503, Bolt asks the
    user to reinstall the app.
    """
    return AuthorizeResult(enterprise_id=None, team_id=None)


async def _cancel_tasks(*tasks: asyncio.Future[Any] | None) -> None:
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)


@contextmanager
def _without_variables(*names: str) -> Iterator[None]:
    """Remove these environment variables for the duration of the block."""
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
