"""Calling Slack's Web API, and sorting its failures by what to do about them."""

import time
import urllib.request
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from slack_sdk.errors import SlackApiError
from slack_sdk.web.async_client import AsyncWebClient

from bot.config import SlackSettings
from collectors.clock import steady_clock

Json = dict[str, Any]

_TIMEOUT_S = 15
_DEFAULT_RETRY_S = 5.0
_MAY_HAVE_WORKED = ("internal_error", "fatal_error", "request_timeout")
_BUSY = ("ratelimited", "rate_limited", "service_unavailable")
_NEW_TOKEN = "Check slack.bot_token and slack.app_token against the app's settings page."
_MENDS = {
    "channel_not_found": "Check slack.channel. If it is private, /invite @gpuward to it.",
    "not_in_channel": "Type /invite @gpuward in the channel.",
    "is_archived": "Unarchive the channel, or set slack.channel to another.",
    "restricted_action": "A workspace admin must allow the app to post there.",
    "messages_tab_disabled": "Turn on the Messages tab, under the app's App Home.",
    "missing_scope": "Give the app the scopes that `gpuward manifest` lists, and reinstall it.",
}
BAD_TOKEN = (
    *("invalid_auth", "not_authed", "not_allowed_token_type"),
    *("token_revoked", "token_expired", "account_inactive"),
)
BAD_BLOCKS = ("invalid_blocks", "invalid_blocks_format", "msg_blocks_too_long", "msg_too_long")
_RESPONSE_REFUSALS = (*BAD_BLOCKS, "expired_url", "used_url")


class SlackError(Exception):
    """The call certainly did nothing, unless this is an `UncertainError`."""


class UnreachableError(SlackError):
    pass


class UncertainError(SlackError):
    """It may have worked. Look before trying again."""


class RateLimitedError(SlackError):
    def __init__(self, seconds: float) -> None:
        super().__init__("Slack asked for a pause.")
        self.seconds = seconds


class RefusedError(SlackError):
    def __init__(self, code: str) -> None:
        mend = _NEW_TOKEN if code in BAD_TOKEN else _MENDS.get(code, "")
        super().__init__(f"Slack answered {code}. {mend}".strip())
        self.code = code


def proxy_for(url: str) -> str | None:
    """The SDK uses HTTPS_PROXY by itself, but ignores NO_PROXY."""
    proxies = urllib.request.getproxies()
    if urllib.request.proxy_bypass(urlsplit(url).netloc):
        return None
    proxy = proxies.get("https") or proxies.get("http")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


class SlackApi:
    def __init__(self, settings: SlackSettings, session: aiohttp.ClientSession) -> None:
        assert settings.bot_token
        self.client = AsyncWebClient(
            token=settings.bot_token.get_secret_value(),
            base_url=settings.api_url.rstrip("/") + "/",
            session=session,
            timeout=_TIMEOUT_S,
            retry_handlers=[],  # the default one posts again after a dropped connection
        )
        self.client.proxy = proxy_for(settings.api_url)
        self._session = session
        self._barred_until: dict[str, float] = {}
        self._clock, self._ahead_s = steady_clock(), 0.0

    def now(self) -> float:
        """By Slack's clock, which stamps the messages. Ours may be hours out."""
        return self._clock() + self._ahead_s

    def check_allowed(self, method: str) -> None:
        if (wait_s := self._barred_until.get(method, 0) - time.monotonic()) > 0:
            raise RateLimitedError(wait_s)

    async def call(self, method: str, **arguments: Any) -> Json:
        self.check_allowed(method)
        try:
            response = await getattr(self.client, method.replace(".", "_"))(**arguments)
        except SlackApiError as error:
            raise self._sorted(method, error.response) from None
        except aiohttp.ClientConnectorError as error:
            raise UnreachableError(f"Slack cannot be reached ({error.strerror}).") from None
        except aiohttp.ClientHttpProxyError as error:
            raise UnreachableError(f"The proxy refused to reach Slack ({error.status}).") from None
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            raise UncertainError(f"Slack did not answer ({type(error).__name__}).") from None
        with suppress(ValueError):
            date = response.headers.get("Date") or response.headers.get("date", "")
            self._ahead_s = parsedate_to_datetime(date).timestamp() - self._clock()
        return dict(response.data)

    def _sorted(self, method: str, response: Any) -> SlackError:
        # A gateway's 503 is not JSON, so the status comes first.
        status = getattr(response, "status_code", None) or getattr(response, "status", 500)
        data = getattr(response, "data", None)
        code = data.get("error") if isinstance(data, dict) else None
        if status == 429 or code in _BUSY:
            headers = {name.lower(): value for name, value in response.headers.items()}
            asked = str(headers.get("retry-after", ""))
            seconds = float(asked) if asked.isdecimal() else _DEFAULT_RETRY_S
            self._barred_until[method] = time.monotonic() + seconds
            return RateLimitedError(seconds)
        if status >= 500 or code is None or code in _MAY_HAVE_WORKED:
            return UncertainError(f"Slack failed ({code or status}).")
        return RefusedError(code)

    async def respond(self, response_url: str, payload: Json) -> None:
        """Bolt's `respond` hides HTTP errors, and repeats itself after a dropped connection."""
        try:
            async with self._session.post(
                response_url,
                json=payload,
                proxy=proxy_for(response_url),
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
            ) as response:
                status, answer = response.status, await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            raise UncertainError(f"Slack did not answer ({type(error).__name__}).") from None
        if status == 200:
            return
        # The reason comes as JSON or as bare text.
        if code := next((each for each in _RESPONSE_REFUSALS if each in answer), None):
            raise RefusedError(code)
        kind = UncertainError if status >= 500 else SlackError
        raise kind(f"Slack answered with status {status}.")
