"""The collector's end of the WebSocket to the bot."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import aiohttp
from yarl import URL

from collectors.common.clock import Clock
from collectors.common.settings import ConfigError
from collectors.config import CollectorSettings
from collectors.link import frames
from collectors.link.base import Ask, LinkRejectedError
from collectors.link.frames import Call, Frame, Ping, Pong, Refused, Result
from collectors.link.remote import BATCH_BYTES, FLUSH_POLL_S, RemoteLink
from collectors.link.tls import CERTIFICATE_DATE_ERRORS, certificate_error_text, client_context

Socket = aiohttp.ClientWebSocketResponse[bool]

_CLOSE_TIMEOUT_S = 0.5
_CONNECTION_ERRORS = (aiohttp.ClientError, OSError)
_TOKEN_HINT = (
    "Set it to the bot's server.token, or to the contents of the file `token` in the bot's "
    "state folder."
)


class WebSocketLink(RemoteLink):
    """A `Link` that connects straight to the bot's HTTP port.

    Events stay in the backlog until a `Pong` acknowledges them, and are sent again after a
    reconnect.
    """

    def __init__(
        self, settings: CollectorSettings, now: Clock, ping_s: float = frames.PING_S
    ) -> None:
        super().__init__(settings, now, ping_s)
        self._url, self._token = _address(settings), _token(settings)
        self._secure = self._url.scheme in ("https", "wss")
        self._tls = client_context(settings.ca_file) if self._secure else None
        self._socket: Socket | None = None

    async def flush(self) -> None:
        """Ping until the bot has acknowledged every event, or the connection is down."""
        while self._socket is not None and self._backlog:
            with suppress(*_CONNECTION_ERRORS):
                await _send(self._socket, Ping(sent=self._now()))
            await asyncio.sleep(FLUSH_POLL_S)

    async def run(self, answer: Ask) -> None:
        """Send events and pass requests to `answer`, reconnecting as needed, until cancelled."""

        async def attempt() -> None:
            try:
                await self._connect(session, answer)
            except _CONNECTION_ERRORS as error:
                self._report_failure(error)

        async with aiohttp.ClientSession() as session:
            await self._reconnector.run(attempt)

    async def _connect(self, session: aiohttp.ClientSession, answer: Ask) -> None:
        """Open one connection and use it until it fails. This always ends by raising."""
        async with asyncio.timeout(self._timeout_s):
            socket = await session.ws_connect(
                self._url.with_path(self._url.path.rstrip("/") + frames.PATH),
                headers={"Authorization": f"Bearer {self._token}"},
                ssl=self._tls or True,
                compress=0,  # compression would cost the bot 110 KiB of memory per node
                timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_TIMEOUT_S),
            )
        try:
            await self._handshake(socket)
            self._socket = socket
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send_events(socket))
                group.create_task(self._ping_forever(socket))
                group.create_task(self._listen(socket, answer))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._socket = None
            # Without a timeout, closing would block on a full send buffer if the bot is dead.
            with suppress(*_CONNECTION_ERRORS):
                await asyncio.wait_for(socket.close(), _CLOSE_TIMEOUT_S)

    async def _handshake(self, socket: Socket) -> None:
        """Send the `Hello`, and wait for the bot to accept it."""
        await _send(socket, self._hello())
        match await self._receive(socket):
            case Refused(reason=reason):
                raise LinkRejectedError(reason)
            case Pong() as pong:
                self._handle_pong(pong)
            case _:
                raise ConnectionError("it does not answer as a gpuward bot does")
        self._note_connected(self._url)

    async def _receive(self, socket: Socket) -> Frame | None:
        message = await socket.receive(self._timeout_s)
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise ConnectionError("it closed the connection")
        return frames.parse_frame(message.data)

    async def _listen(self, socket: Socket, answer: Ask) -> None:
        while True:
            match await self._receive(socket):
                case Pong() as pong:
                    self._handle_pong(pong)
                case Call() as call:
                    self._start_answering(call, answer, partial(_send_result, socket))

    def _handle_pong(self, pong: Pong) -> None:
        self._note_clock(pong)
        self._backlog.acknowledge(pong.applied)

    async def _ping_forever(self, socket: Socket) -> None:
        while True:
            await asyncio.sleep(self._ping_s)
            await _send(socket, Ping(sent=self._now()))

    async def _send_events(self, socket: Socket) -> None:
        """Send the known runs' descriptions, then the whole backlog, then each new event."""
        descriptions = self._backlog.run_descriptions(self._now())
        lines = [event.model_dump_json().encode() for event in descriptions]
        last_sent_seq = -1
        while True:
            self._has_new_events.clear()
            for entry in self._backlog.after(last_sent_seq):
                lines.append(entry.line)
                last_sent_seq = entry.seq
            for batch in _batches(map(self._on_bot_clock, lines)):
                await socket.send_bytes(batch)
                await asyncio.sleep(0)  # yield, so that a long backlog does not delay requests
            lines = []
            await self._wait_for_events()

    def _report_failure(self, error: Exception) -> None:
        """Log why the connection failed, or raise `ConfigError` if a setting was never right."""
        if isinstance(error, aiohttp.WSServerHandshakeError) and error.status == 401:
            topic, is_setting = "token", True
            text = f"The bot at {self._url} refused collector.token. {_TOKEN_HINT}"
        elif isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = error.certificate_error
            topic, text = "certificate", certificate_error_text(str(self._url), cause)
            is_setting = getattr(cause, "verify_code", None) not in CERTIFICATE_DATE_ERRORS
        else:
            topic, is_setting = "down", False
            text = f"Cannot reach the bot at {self._url}: {self._describe_error(error)}."
        self._reconnector.note_failure(topic, text, is_setting=is_setting)

    def _describe_error(self, error: Exception) -> str:
        """Return a short phrase for a connection error, with the likely fix if there is one."""
        match error:
            case TimeoutError():
                return "no answer"
            case aiohttp.WSServerHandshakeError():
                return f"HTTP {error.status}; check that collector.bot_url is the bot's address"
            case aiohttp.ClientSSLError():
                return "TLS failed; if the bot has no server.tls_cert, use http://"
            case aiohttp.ClientConnectorError() if (error.errno or 0) > 0:
                return os.strerror(error.errno or 0)
            case aiohttp.ClientConnectorError():
                return str(error.strerror or error.os_error)
            case aiohttp.ServerDisconnectedError() | aiohttp.ClientOSError() if not self._secure:
                return "it hung up; if the bot has a server.tls_cert, use https://"
        return " ".join(str(error).split()) or type(error).__name__


async def _send(socket: Socket, frame: Frame) -> None:
    await socket.send_str(frame.model_dump_json())


async def _send_result(socket: Socket, result: Result) -> None:
    with suppress(*_CONNECTION_ERRORS):  # the bot repeats a request that gets no answer
        await _send(socket, result)


def _batches(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Join lines into messages. A message ends with the line that takes it to `BATCH_BYTES`."""
    batch = bytearray()
    for line in lines:
        batch += line + b"\n"
        if len(batch) >= BATCH_BYTES:
            yield bytes(batch)
            batch.clear()
    if batch:
        yield bytes(batch)


def _address(settings: CollectorSettings) -> URL:
    """Return the validated `collector.bot_url`, or raise `ConfigError`."""
    example = 'Set it to the bot\'s address, such as "http://bot:8765".'
    if settings.bot_url is None:
        raise ConfigError(f"collector.bot_url: not set. {example}")
    try:
        url = URL(settings.bot_url)
    except ValueError as error:
        raise ConfigError(f"collector.bot_url: {error}. {example}") from None
    if settings.ca_file and url.scheme in ("http", "ws"):
        raise ConfigError(
            "collector.ca_file is set, but collector.bot_url is not encrypted. "
            "Start the address with https://, or remove ca_file."
        )
    return url


def _token(settings: CollectorSettings) -> str:
    """Return the validated `collector.token`, or raise `ConfigError`."""
    token = settings.token.get_secret_value() if settings.token else ""
    if not token or not token.isprintable():
        problem = "must be one line" if token else "not set"
        raise ConfigError(f"collector.token: {problem}. {_TOKEN_HINT}")
    return token
