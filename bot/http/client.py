"""The HTTP client with which the command line talks to a running bot."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import aiohttp
from pydantic import TypeAdapter

from bot.config import ServerSettings, split_address
from bot.http.sockets import short_name
from bot.text.cards import Button, Reply
from collectors.link.tls import certificate_error_text, client_context

_REPLY = TypeAdapter(Reply)
_TIMEOUT_S = 30


class BotError(Exception):
    """The bot could not be reached, or rejected the request. The message is for the user."""


class NoBotError(BotError):
    """No bot is listening at the address."""


class BotClient:
    """A client for the bot's admin API. Every method raises `BotError` on failure.

    `root` is the base URL of requests. `where` is the address to show in error messages.
    """

    def __init__(self, session: aiohttp.ClientSession, root: str, where: str) -> None:
        self._session, self._root, self._where = session, root, where

    async def command(self, command: str, text: str) -> Reply:
        """Run a chat command, `gpus` or `cancel`, with `text` as its arguments."""
        body = {"command": command, "text": text}
        return _REPLY.validate_python(await self._call("POST", "/v1/commands", body))

    async def press(self, button: Button) -> Reply:
        """Press a button of an earlier reply."""
        body = {"action": button.action, "value": button.value}
        return _REPLY.validate_python(await self._call("POST", "/v1/buttons", body))

    async def outcome(self, cancel: str, *, or_overdue: bool = False) -> Reply:
        """Wait, with no timeout, for the outcome of the cancel that has this id.

        With `or_overdue`, also return when its wait for a checkpoint has become unusually long.
        """
        path = f"/v1/cancels/{cancel}?or_overdue" if or_overdue else f"/v1/cancels/{cancel}"
        return _REPLY.validate_python(await self._call("GET", path, wait_s=None))

    async def gpus(self) -> Any:
        """Return the parsed JSON list of all GPUs."""
        return await self._call("GET", "/v1/gpus")

    async def claims(self) -> Any:
        """Return the parsed JSON list of all claims."""
        return await self._call("GET", "/v1/claims")

    async def claim(self, text: str, user: str, node: str) -> tuple[Reply, Any]:
        """Claim GPUs for `user`, who is on `node`. Returns the reply and the claim's JSON."""
        answer = await self._call("POST", "/v1/claims", {"text": text, "user": user, "node": node})
        return _REPLY.validate_python(answer), answer["claim"]

    async def release(self, text: str, user: str, node: str, *, force: bool = False) -> Reply:
        """Release claims of `user`, who is on `node`. With `force`, other people's too."""
        body = {"text": text, "user": user, "node": node, "force": force}
        return _REPLY.validate_python(await self._call("POST", "/v1/claims/release", body))

    async def run(self, name: str) -> Any:
        """Return the parsed JSON description of one run."""
        return await self._call("GET", f"/v1/runs/{quote(name, safe='')}")

    async def history(self, query: dict[str, str]) -> AsyncIterator[Any]:
        """Yield each page of the ended runs that match the parameters of `GET /v1/history`."""
        while True:
            page, response = await self._request("GET", f"/v1/history?{urlencode(query)}")
            yield page
            if (link := response.links.get("next")) is None:
                return
            query = dict(parse_qsl(urlsplit(str(link["url"])).query))

    async def report(self, period: str) -> Any:
        """Return the parsed JSON report of a period, which may be empty for the default."""
        return await self._call("GET", f"/v1/report?{urlencode({'period': period})}")

    async def problems(self, wait_s: float) -> dict[str, str]:
        """Return the reason for each failing health check, by the check's name."""
        health = await self._call("GET", "/healthz", wait_s=wait_s)
        return dict(health.get("problems", {}))

    async def _call(
        self, method: str, path: str, body: object = None, wait_s: float | None = _TIMEOUT_S
    ) -> Any:
        return (await self._request(method, path, body, wait_s))[0]

    async def _request(
        self, method: str, path: str, body: object = None, wait_s: float | None = _TIMEOUT_S
    ) -> tuple[Any, aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(total=wait_s, sock_connect=_TIMEOUT_S)
        try:
            async with self._session.request(
                method, self._root + path, json=body, timeout=timeout
            ) as response:
                answer = await response.json()
        except aiohttp.ClientConnectorCertificateError as error:
            raise BotError(certificate_error_text(self._where, error.certificate_error)) from None
        except aiohttp.ClientConnectorError:
            raise _no_bot(self._where) from None
        except (aiohttp.ClientError, TimeoutError):
            raise BotError(
                f"The bot at {self._where} did not answer. A cancel that had begun carries on."
            ) from None
        if response.status != 200 and "error" in answer:
            raise BotError(answer["error"])
        return answer, response


def _no_bot(where: object) -> NoBotError:
    return NoBotError(
        f"No gpuward is running at {where}. "
        "Start `gpuward serve`, or pass the --config that it uses."
    )


@asynccontextmanager
async def connect(
    server: ServerSettings, url: str | None = None, ca_file: Path | None = None
) -> AsyncIterator[BotClient]:
    """Yield a client for the bot.

    It connects to `url` if given, or else to the bot's Unix socket. If that socket is unavailable,
    it connects to `server.listen`, provided that `server.admin_token` is set.
    """
    with ExitStack() as stack:
        try:
            server.socket_path.stat()
        except OSError:
            if url is None and server.listen and server.admin_token:
                url = _listen_url(server.listen, uses_tls=server.tls_cert is not None)
            if url is None:
                raise _no_bot(server.socket_path) from None
        if url:
            token = server.admin_token.get_secret_value() if server.admin_token else ""
            tls = client_context(ca_file) if url.startswith("https:") else True
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls),
                headers={"Authorization": f"Bearer {token}"},
            )
        else:
            name = stack.enter_context(short_name(server.socket_path))
            session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(name))
        root = url or "http://bot"  # on a Unix socket, the host name is only a placeholder
        async with session:
            yield BotClient(session, root.rstrip("/"), url or str(server.socket_path))


def _listen_url(listen: str, *, uses_tls: bool) -> str:
    """Return the URL for a `server.listen` address. A wildcard host becomes loopback."""
    host, port = split_address(listen)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if uses_tls else "http"
    return f"{scheme}://{host}:{port}"
