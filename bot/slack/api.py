"""Calls Slack's Web API, and classifies each failure by what the caller should do next."""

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
from collectors.common.clock import steady_clock

Json = dict[str, Any]

_TIMEOUT_S = 15
_DEFAULT_RETRY_S = 5.0  # used if a rate-limited response has no valid Retry-After header
_OUTCOME_UNKNOWN_CODES = ("internal_error", "fatal_error", "request_timeout")
_RATE_LIMIT_CODES = ("ratelimited", "rate_limited", "service_unavailable")
_BAD_TOKEN_FIX = "Check slack.bot_token and slack.app_token against the app's settings page."
_MIGRATION_FIX = "Wait until the workspace's migration to an Enterprise organization is complete."
# What the operator should do about each of these error codes.
_FIXES = {
    "channel_not_found": "Check slack.channel. If it is private, /invite @gpuward to it.",
    "not_in_channel": "Type /invite @gpuward in the channel.",
    "is_archived": "Unarchive the channel, or set slack.channel to another.",
    "restricted_action": "A workspace admin must allow the app to post there.",
    "restricted_action_read_only_channel": (
        "The channel is read-only. Let the app post there, or use another channel."
    ),
    "restricted_action_thread_only_channel": (
        "The channel allows only replies. Let the app post there, or use another channel."
    ),
    "ekm_access_denied": (
        "The workspace's admins have suspended posting, through Enterprise Key Management. "
        "Ask them to restore it."
    ),
    "message_limit_exceeded": (
        "The workspace has reached the message limit of its plan. Ask its owner to raise the limit."
    ),
    "accesslimited": (
        "The workspace does not accept calls from this network. "
        "Ask its admins to allow this machine's address."
    ),
    "org_login_required": _MIGRATION_FIX,
    "team_added_to_org": _MIGRATION_FIX,
    "messages_tab_disabled": "Turn on the Messages tab, under the app's App Home.",
    "not_enabled": "Turn on the Home tab, under the app's App Home.",
    "missing_scope": "Give the app the scopes that `gpuward manifest` lists, and reinstall it.",
}
# Error codes which mean that the token is unusable.
BAD_TOKEN = (
    "invalid_auth",
    "not_authed",
    "not_allowed_token_type",
    "token_revoked",
    "token_expired",
    "account_inactive",
)
# Error codes which mean that, for now, the bot cannot post anywhere in the workspace.
WORKSPACE_CLOSED = (
    *BAD_TOKEN,
    "accesslimited",
    "message_limit_exceeded",
    "org_login_required",
    "team_added_to_org",
)
# Error codes which mean that the member or group that was looked up does not exist.
NOT_FOUND = ("users_not_found", "user_not_found", "no_such_subteam")
# Error codes which mean that the message's layout or size was rejected. Plain text may still work.
BAD_BLOCKS = ("invalid_blocks", "invalid_blocks_format", "msg_blocks_too_long", "msg_too_long")
_RESPONSE_URL_ERROR_CODES = (*BAD_BLOCKS, "expired_url", "used_url")


class SlackError(Exception):
    """A call to Slack failed. The call had no effect, unless this is an `OutcomeUnknownError`."""


class UnreachableError(SlackError):
    """Slack could not be reached, or did not answer a call that is safe to repeat."""


class OutcomeUnknownError(SlackError):
    """The call failed in a way that leaves its effect unknown. Check before repeating it."""


class RateLimitedError(SlackError):
    """A rate limit applies, or Slack is busy. The call can be repeated after `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__("Slack is rate limiting requests.")
        self.seconds = seconds


class RefusedError(SlackError):
    """Slack rejected the call with the error `code`. The text includes the fix, if one is known."""

    def __init__(self, code: str) -> None:
        fix = _BAD_TOKEN_FIX if code in BAD_TOKEN else _FIXES.get(code, "")
        super().__init__(f"Slack answered {code}. {fix}".strip())
        self.code = code


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment sets for `url`, or None to connect directly.

    The SDK reads HTTPS_PROXY by itself, but it ignores NO_PROXY.
    """
    proxies = urllib.request.getproxies()
    if urllib.request.proxy_bypass(urlsplit(url).netloc):
        return None
    proxy = proxies.get("https") or proxies.get("http")
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    return proxy


class SlackApi:
    """A Web API client that never retries, honours rate limits, and fails with `SlackError`."""

    def __init__(self, settings: SlackSettings, session: aiohttp.ClientSession) -> None:
        assert settings.bot_token
        self.client = AsyncWebClient(
            token=settings.bot_token.get_secret_value(),
            base_url=settings.api_url.rstrip("/") + "/",
            session=session,
            timeout=_TIMEOUT_S,
            # The default handler retries after a dropped connection, which could post twice.
            retry_handlers=[],
        )
        self.client.proxy = proxy_for(settings.api_url)
        self._session = session
        self._rate_limited_until: dict[str, float] = {}  # by method, on the monotonic clock
        self._clock = steady_clock()
        self._slack_clock_offset_s = 0.0  # taken from the latest response's Date header

    def now(self) -> float:
        """Return the Unix time by Slack's clock.

        Message timestamps come from that clock, and this machine's clock may be wrong by hours.
        """
        return self._clock() + self._slack_clock_offset_s

    def check_allowed(self, method: str) -> None:
        """Raise `RateLimitedError` if an earlier rate limit on `method` still applies."""
        if (wait_s := self._rate_limited_until.get(method, 0) - time.monotonic()) > 0:
            raise RateLimitedError(wait_s)

    async def call(self, method: str, **arguments: Any) -> Json:
        """Call a method such as `chat.postMessage` once, and return the response's body."""
        self.check_allowed(method)
        try:
            response = await getattr(self.client, method.replace(".", "_"))(**arguments)
        except SlackApiError as error:
            raise self._classify_error(method, error.response) from None
        except aiohttp.ClientConnectorError as error:
            raise UnreachableError(f"Slack cannot be reached ({error.strerror}).") from None
        except aiohttp.ClientHttpProxyError as error:
            raise UnreachableError(f"The proxy refused to reach Slack ({error.status}).") from None
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            raise OutcomeUnknownError(f"Slack did not answer ({type(error).__name__}).") from None
        with suppress(ValueError):
            date = response.headers.get("Date") or response.headers.get("date", "")
            self._slack_clock_offset_s = parsedate_to_datetime(date).timestamp() - self._clock()
        return dict(response.data)

    def _classify_error(self, method: str, response: Any) -> SlackError:
        """Return the error to raise for a failed response, and record any rate limit."""
        # A gateway's 503 has no JSON body, so the SDK may pass on the raw aiohttp response. That
        # has `status` in place of `status_code`, and no `data`.
        status = getattr(response, "status_code", None) or getattr(response, "status", 500)
        data = getattr(response, "data", None)
        code = data.get("error") if isinstance(data, dict) else None
        if status == 429 or code in _RATE_LIMIT_CODES:
            headers = {name.lower(): value for name, value in response.headers.items()}
            retry_after = str(headers.get("retry-after", ""))
            seconds = float(retry_after) if retry_after.isdecimal() else _DEFAULT_RETRY_S
            self._rate_limited_until[method] = time.monotonic() + seconds
            return RateLimitedError(seconds)
        if status >= 500 or code is None or code in _OUTCOME_UNKNOWN_CODES:
            return OutcomeUnknownError(f"Slack failed ({code or status}).")
        return RefusedError(code)

    async def respond(self, response_url: str, payload: Json) -> None:
        """Post a reply to the response URL of a slash command or a button click.

        Bolt's own `respond` hides HTTP errors, and posts again after a dropped connection.
        """
        try:
            async with self._session.post(
                response_url,
                json=payload,
                proxy=proxy_for(response_url),
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
            ) as response:
                status, body = response.status, await response.text(errors="replace")
        except aiohttp.ClientConnectorError as error:
            raise UnreachableError(f"Slack cannot be reached ({error.strerror}).") from None
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            raise OutcomeUnknownError(f"Slack did not answer ({type(error).__name__}).") from None
        if status == 200:
            return
        # The error code arrives either in JSON or as bare text, so search the whole body.
        for code in _RESPONSE_URL_ERROR_CODES:
            if code in body:
                raise RefusedError(code)
        error_type = OutcomeUnknownError if status >= 500 else SlackError
        raise error_type(f"Slack answered with status {status}.")
