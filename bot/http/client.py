"""Talking to a running bot."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from pydantic import TypeAdapter

from bot.cards import Button, Reply
from bot.config import ServerSettings, split_address
from bot.http.sockets import short_name
from collectors.link.tls import distrust, trusting

_REPLY = TypeAdapter(Reply)
_TIMEOUT_S = 30


class BotError(Exception):
    """The bot could not be reached, or said no."""


class NoBotError(BotError):
    """Nothing is listening."""


class BotClient:
    def __init__(self, session: aiohttp.ClientSession, root: str, where: str) -> None:
        self._session, self._root, self._where = session, root, where

    async def command(self, command: str, text: str) -> Reply:
        body = {"command": command, "text": text}
        return _REPLY.validate_python(await self._call("POST", "/v1/commands", body))

    async def press(self, button: Button) -> Reply:
        body = {"action": button.action, "value": button.value}
        return _REPLY.validate_python(await self._call("POST", "/v1/buttons", body))

    async def outcome(self, cancel: str) -> Reply:
        """Waits for as long as the cancel takes."""
        return _REPLY.validate_python(await self._call("GET", f"/v1/cancels/{cancel}", wait_s=None))

    async def gpus(self) -> Any:
        return await self._call("GET", "/v1/gpus")

    async def run(self, name: str) -> Any:
        return await self._call("GET", f"/v1/runs/{quote(name, safe='')}")

    async def problems(self, wait_s: float) -> dict[str, str]:
        """Why it is unhealthy, by check."""
        return dict((await self._call("GET", "/healthz", wait_s=wait_s)).get("problems", {}))

    async def _call(
        self, method: str, path: str, body: object = None, wait_s: float | None = _TIMEOUT_S
    ) -> Any:
        timeout = aiohttp.ClientTimeout(total=wait_s, sock_connect=_TIMEOUT_S)
        try:
            async with self._session.request(
                method, self._root + path, json=body, timeout=timeout
            ) as response:
                answer = await response.json()
        except aiohttp.ClientConnectorCertificateError as error:
            raise BotError(distrust(self._where, error.certificate_error)) from None
        except aiohttp.ClientConnectorError:
            raise _no_bot(self._where) from None
        except (aiohttp.ClientError, TimeoutError):
            raise BotError(
                f"The bot at {self._where} did not answer. A cancel that had begun carries on."
            ) from None
        if response.status != 200 and "error" in answer:
            raise BotError(answer["error"])
        return answer


def _no_bot(where: object) -> NoBotError:
    return NoBotError(
        f"No gpuward is running at {where}. "
        "Start `gpuward serve`, or pass the --config that it uses."
    )


@asynccontextmanager
async def connect(
    server: ServerSettings, url: str | None = None, ca_file: Path | None = None
) -> AsyncIterator[BotClient]:
    """To `url` if given; else through the private socket; else to `server.listen`."""
    with ExitStack() as stack:
        try:
            server.socket_path.stat()
        except OSError:
            if url is None and server.listen and server.admin_token:
                host, port = split_address(server.listen)
                host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
                host = f"[{host}]" if ":" in host else host
                url = f"{'https' if server.tls_cert else 'http'}://{host}:{port}"
            if url is None:
                raise _no_bot(server.socket_path) from None
        if url:
            token = server.admin_token.get_secret_value() if server.admin_token else ""
            tls = trusting(ca_file) if url.startswith("https:") else True
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls),
                headers={"Authorization": f"Bearer {token}"},
            )
        else:
            name = stack.enter_context(short_name(server.socket_path))
            session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(name))
        async with session:
            yield BotClient(
                session, (url or "http://bot").rstrip("/"), url or str(server.socket_path)
            )
