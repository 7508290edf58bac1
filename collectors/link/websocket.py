"""The collector's end of the WebSocket to the bot."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import aiohttp
from yarl import URL

from collectors.clock import Clock
from collectors.config import CollectorSettings
from collectors.link import frames
from collectors.link.base import Ask, TurnedAwayError
from collectors.link.frames import Call, Frame, Ping, Pong, Refused, Result
from collectors.link.remote import BATCH_BYTES, FLUSH_POLL_S, RemoteLink
from collectors.link.tls import OUT_OF_DATE, distrust, trusting
from collectors.settings import ConfigError

Socket = aiohttp.ClientWebSocketResponse[bool]

_CLOSE_S = 0.5
_BROKEN = (aiohttp.ClientError, OSError)


class WebSocketLink(RemoteLink):
    def __init__(
        self, settings: CollectorSettings, now: Clock, ping_s: float = frames.PING_S
    ) -> None:
        super().__init__(settings, now, ping_s)
        self._url, self._token = _address(settings), _token(settings)
        self._secure = self._url.scheme in ("https", "wss")
        self._tls = trusting(settings.ca_file) if self._secure else None
        self._socket: Socket | None = None

    async def flush(self) -> None:
        while self._socket is not None and self._backlog:
            with suppress(*_BROKEN):
                await _send(self._socket, Ping(sent=self._now()))
            await asyncio.sleep(FLUSH_POLL_S)

    async def run(self, answer: Ask) -> None:
        async def attempt() -> None:
            try:
                await self._connect(session, answer)
            except _BROKEN as error:
                self._report(error)

        async with aiohttp.ClientSession() as session:
            await self._redial.run(attempt)

    async def _connect(self, session: aiohttp.ClientSession, answer: Ask) -> None:
        async with asyncio.timeout(self._patience_s):
            link = await session.ws_connect(
                self._url.with_path(self._url.path.rstrip("/") + frames.PATH),
                headers={"Authorization": f"Bearer {self._token}"},
                ssl=self._tls or True,
                compress=0,  # it would cost the bot 110 KiB a node
                timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_S),
            )
        try:
            await self._greet(link)
            self._socket = link
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send_events(link))
                group.create_task(self._ping(link))
                group.create_task(self._listen(link, answer))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._socket = None
            with suppress(*_BROKEN):  # a dead peer's full buffers would hold up the goodbye
                await asyncio.wait_for(link.close(), _CLOSE_S)

    async def _greet(self, link: Socket) -> None:
        await _send(link, self._hello())
        match await self._receive(link):
            case Refused(reason=reason):
                raise TurnedAwayError(reason)
            case Pong() as pong:
                self._note(pong)
            case _:
                raise ConnectionError("it does not answer as a gpuward bot does")
        self._note_connected(self._url)

    async def _receive(self, link: Socket) -> Frame | None:
        message = await link.receive(self._patience_s)
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise ConnectionError("it closed the connection")
        return frames.parse_frame(message.data)

    async def _listen(self, link: Socket, answer: Ask) -> None:
        while True:
            match await self._receive(link):
                case Pong() as pong:
                    self._note(pong)
                case Call() as call:
                    self._start_answering(call, answer, partial(_send_result, link))

    def _note(self, pong: Pong) -> None:
        self._note_clock(pong)
        self._backlog.acknowledge(pong.applied)

    async def _ping(self, link: Socket) -> None:
        while True:
            await asyncio.sleep(self._ping_s)
            await _send(link, Ping(sent=self._now()))

    async def _send_events(self, link: Socket) -> None:
        lines = [each.model_dump_json().encode() for each in self._backlog.reminders(self._now())]
        sent = -1
        while True:
            self._has_news.clear()
            for entry in self._backlog.after(sent):
                lines.append(entry.line)
                sent = entry.seq
            for batch in _batches(map(self._corrected, lines)):
                await link.send_bytes(batch)
                await asyncio.sleep(0)  # a long backlog must not hold up requests
            lines = []
            await self._wait_for_news()

    def _report(self, error: Exception) -> None:
        if isinstance(error, aiohttp.WSServerHandshakeError) and error.status == 401:
            topic, is_setting = "token", True
            text = (
                f"The bot at {self._url} refused collector.token. Set it to the bot's "
                "server.token, or to what the file `token` in the bot's state folder holds."
            )
        elif isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = error.certificate_error
            topic, text = "certificate", distrust(str(self._url), cause)
            is_setting = getattr(cause, "verify_code", None) not in OUT_OF_DATE
        else:
            topic, is_setting = "down", False
            text = f"Cannot reach the bot at {self._url}: {self._reason(error)}."
        self._redial.note_failure(topic, text, is_setting=is_setting)

    def _reason(self, error: Exception) -> str:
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


async def _send(link: Socket, frame: Frame) -> None:
    await link.send_str(frame.model_dump_json())


async def _send_result(link: Socket, result: Result) -> None:
    with suppress(*_BROKEN):  # the bot asks again
        await _send(link, result)


def _batches(lines: Iterable[bytes]) -> Iterator[bytes]:
    batch = bytearray()
    for line in lines:
        batch += line + b"\n"
        if len(batch) >= BATCH_BYTES:
            yield bytes(batch)
            batch.clear()
    if batch:
        yield bytes(batch)


def _address(settings: CollectorSettings) -> URL:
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
    token = settings.token.get_secret_value() if settings.token else ""
    if not token or not token.isprintable():
        raise ConfigError(
            f"collector.token: {'must be one line' if token else 'not set'}. Set it to the bot's "
            "server.token, or to what the file `token` in the bot's state folder holds."
        )
    return token
