"""Makes HTTP requests to a receiver, and words their failures without the receiver's URL."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import aiohttp
from yarl import URL

from bot.receivers.client import DeliveryError
from collectors.common.units import HOUR

_TIMEOUT_S = 15
_MAX_RETRY_AFTER_S = HOUR
_OVERLOADED = (429, 502, 503, 504)
_CHECK_NETWORK = "Check its url, the network, and any proxy in HTTPS_PROXY or HTTP_PROXY."


class Requests:
    """One receiver's connections. They are its own, so that its hanging delays no other."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def make(
        self, method: str, url: URL, body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> None:
        """Make one request. Raises `DeliveryError` unless the answer has a status of 2xx."""
        if self._session is None:
            timeout = aiohttp.ClientTimeout(total=_TIMEOUT_S)
            self._session = aiohttp.ClientSession(timeout=timeout, trust_env=True)
        sent_headers = {"Content-Type": "application/json", "User-Agent": "gpuward", **headers}
        try:
            async with self._session.request(
                method, url, data=body, headers=sent_headers, allow_redirects=False
            ) as response:
                status, retry_after = response.status, response.headers.get("Retry-After", "")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise DeliveryError(*_cause_and_fix(error), is_outage=True) from None
        if not 200 <= status < 300:
            raise _refusal(status, retry_after)

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _cause_and_fix(error: Exception) -> tuple[str, str]:
    """Describe an error without its own text, which may hold the URL."""
    match error:
        case TimeoutError():
            return f"it did not answer within {_TIMEOUT_S}s", _CHECK_NETWORK
        case aiohttp.ClientConnectorCertificateError():
            fix = "Check its url, or set SSL_CERT_FILE to a bundle that includes its CA."
            return "its certificate is not trusted", fix
        case aiohttp.ClientSSLError():
            return "TLS failed", "If it serves plain HTTP, begin its url with http://."
        case aiohttp.ClientConnectorDNSError():
            return "its host's name was not found", _CHECK_NETWORK
        case OSError(errno=int(number)) if number > 0:
            return f"it cannot be reached ({os.strerror(number)})", _CHECK_NETWORK
    return f"the request failed ({type(error).__name__})", _CHECK_NETWORK


def _refusal(status: int, retry_after: str) -> DeliveryError:
    wait_s, fix = _seconds_until(retry_after), "Check its url, and look at its own log."
    if status == HTTPStatus.GONE:
        wait_s, fix = math.inf, "Nothing more is sent to it. Change its url, and restart the bot."
    elif 300 <= status < 400:
        fix = "Redirects are not followed, so set its url to the final address."
    elif status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        fix = "Check the credentials in its url, and any secret."
    return DeliveryError(
        f"it answered with status {status}",
        fix,
        is_outage=status in _OVERLOADED,
        retry_after_s=wait_s,
        status=status,
    )


def _seconds_until(retry_after: str) -> float:
    """Read a Retry-After header, which holds seconds or a date. Returns 0 for anything else."""
    with suppress(ValueError, OverflowError):
        if retry_after.isdecimal():
            return min(int(retry_after), _MAX_RETRY_AFTER_S)
        return min(parsedate_to_datetime(retry_after).timestamp() - time.time(), _MAX_RETRY_AFTER_S)
    return 0
