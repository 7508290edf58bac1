"""Requests to the Kubernetes API server, with lightkube's credentials and HTTP client.

lightkube's own `watch` and `delete` are not used. The first asks for no bookmarks, so a quiet
watch expires, and the second cannot name the object's UID.
"""

import json
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from collectors.host.failures import cause_of
from collectors.schedulers.base import SchedulerError

if TYPE_CHECKING:
    from httpx2 import AsyncClient, Response

Json = dict[str, Any]

_TIMEOUT_S = 8.0  # under the life of a request from the bot
_LIST_TIMEOUT_S = 60.0
_PAGE_SIZE = 250
_MAX_MESSAGE_CHARACTERS = 300


class ApiError(SchedulerError):
    """The API server has answered with an error. `code` is its HTTP status."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"Kubernetes answered {code}: {message[:_MAX_MESSAGE_CHARACTERS]}")
        self.code = code


class Api:
    """A connection to the API server, opened on first use. Every method raises `SchedulerError`."""

    def __init__(self) -> None:
        self._client: AsyncClient | None = None

    async def send(self, method: str, path: str, body: Json | None = None) -> Json:
        """Get, create, patch or delete one object. A patch is a JSON merge patch."""
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        client = self._connect()
        with _transport_errors():
            response = await client.request(
                method, path, json=body, headers={"Content-Type": media}, timeout=_TIMEOUT_S
            )
            return _body(response)

    async def pages(self, path: str, selectors: Mapping[str, str]) -> AsyncIterator[Json]:
        """Yield each page of a list."""
        client, more = self._connect(), {"limit": str(_PAGE_SIZE)}
        while True:
            with _transport_errors():
                params = {**selectors, **more}
                page = _body(await client.get(path, params=params, timeout=_LIST_TIMEOUT_S))
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            more["continue"] = token

    async def events(
        self, path: str, selectors: Mapping[str, str], version: str, seconds: int
    ) -> AsyncIterator[Json]:
        """Yield the changes after `version`, until the server ends the watch after `seconds`."""
        client = self._connect()
        params = {**selectors, "watch": "true", "allowWatchBookmarks": "true"}
        params |= {"resourceVersion": version, "timeoutSeconds": str(seconds)}
        # The read's timeout is what notices a server that has gone without closing the connection.
        timeout = (_TIMEOUT_S, seconds + _TIMEOUT_S, _TIMEOUT_S, _TIMEOUT_S)
        with _transport_errors():
            async with client.stream("GET", path, params=params, timeout=timeout) as response:
                if response.is_error:
                    await response.aread()
                    _body(response)
                # `aiter_lines` would also split at U+0085, which an annotation may hold.
                rest = b""
                async for chunk in response.aiter_bytes():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for event in map(json.loads, filter(None, lines)):
                        if event["type"] == "ERROR":
                            status = event["object"]
                            raise ApiError(status.get("code", 500), status.get("message", ""))
                        yield event

    async def aclose(self) -> None:
        if self._client:
            await self._client.aclose()

    def _connect(self) -> "AsyncClient":
        if self._client is None:
            self._client = _new_client()
        return self._client


def _new_client() -> "AsyncClient":
    try:
        from lightkube.config import client_adapter, kubeconfig  # optional, and slow to import
    except ImportError:
        raise SchedulerError(
            "Kubernetes needs lightkube: run `pip install 'gpuward[kubernetes]'`"
        ) from None
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs every request at INFO
    try:
        config = kubeconfig.KubeConfig.from_env().get()
        assert config is not None
        client: AsyncClient = client_adapter.AsyncClient(config, client_adapter.ConnectionParams())
    except Exception as error:  # its text is left out, because it can quote a token from the file
        raise SchedulerError(
            f"no credentials for Kubernetes could be read ({type(error).__name__}): run gpuward "
            "in a pod that has a service account, or set KUBECONFIG to one kubeconfig file"
        ) from None
    return client


@contextmanager
def _transport_errors() -> Iterator[None]:
    from httpx2 import HTTPError
    from lightkube import ConfigError

    try:
        yield
    except (HTTPError, ConfigError, OSError, ValueError) as error:
        raise SchedulerError(f"the Kubernetes API does not answer ({cause_of(error)})") from None


def _body(response: "Response") -> Json:
    if response.is_success:
        return dict(response.json())
    try:
        message = str(response.json()["message"])
    except (ValueError, LookupError, TypeError):
        message = response.reason_phrase
    raise ApiError(response.status_code, message)
