"""Checks the Slack tokens, scopes and channels.

The checks open no socket, because Slack would send some of a running bot's commands to it.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from types import SimpleNamespace

import aiohttp

from bot.config import Config, SlackSettings
from bot.doctor.people import check_people
from bot.doctor.result import Result, note, ok, problem
from bot.slack.api import (
    NOT_FOUND,
    Json,
    RateLimitedError,
    RefusedError,
    SlackApi,
    SlackError,
    proxy_for,
)
from bot.slack.blocks import render
from bot.slack.home import reply_view
from bot.slack.ids import is_channel_id, is_direct_channel, is_group_id
from bot.slack.manifest import manifest
from bot.store.database import DATABASE, StateError
from bot.store.messages import remembered_channels
from bot.text.cards import Card
from collectors.host.lanes import in_thread

_CALL_TIMEOUT_S = 10
_MAX_MEMBER_LOOKUPS = 3
_HOME_TEST = Card(
    "gpuward doctor has checked this tab",
    lines=(
        "If you see this, the bot is not running, or the app lacks the event app_home_opened, "
        "which `gpuward manifest` lists.",
    ),
)
_INVITE = "Type /invite @gpuward in it."
# By Slack's error code: what is wrong with the channel, and the fix.
_CHANNEL_FAULTS = {
    "channel_not_found": ("is not found", "Check {setting}. If it is private: " + _INVITE),
    "not_in_channel": ("does not have the bot as a member", _INVITE),
    "is_archived": ("is archived", "Unarchive it, or set {setting} to another."),
}


async def check_slack(config: Config, *, send_test: bool) -> AsyncIterator[Result]:
    """Run every Slack check. With `send_test`, also post a test alert to each channel."""
    settings = config.slack
    if not settings.bot_token:
        fix = "`gpuward manifest` shows how to get them."
        if send_test:
            yield problem("slack", "There are no tokens, so no test alert was sent.", fix)
        elif not config.collector.bot_url:
            yield note("slack", "There are no tokens, so alerts print in the terminal.", fix)
        return
    # Slack lists a token's scopes only in a response header, which `SlackApi.call` does not return.
    headers: dict[str, str] = {}

    async def record_headers(
        _: aiohttp.ClientSession, __: SimpleNamespace, ended: aiohttp.TraceRequestEndParams
    ) -> None:
        headers.update({name.lower(): value for name, value in ended.response.headers.items()})

    trace = aiohttp.TraceConfig()
    trace.on_request_end.append(record_headers)
    timeout = aiohttp.ClientTimeout(total=_CALL_TIMEOUT_S)
    async with aiohttp.ClientSession(timeout=timeout, trace_configs=[trace]) as session:
        api = SlackApi(settings, session)
        try:
            identity = await api.call("auth.test")
        except RefusedError as refusal:
            fix = "Copy it again from the app's OAuth & Permissions page."
            yield problem("bot token", f"Slack refused slack.bot_token ({refusal.code}).", fix)
            yield await _check_app_token(settings, api)
            return
        except SlackError as error:
            yield _call_failure("slack", error, settings)
            return
        granted = headers.get("x-oauth-scopes")
        yield ok(
            "bot token",
            f"The bot is @{identity.get('user')} in the workspace {identity.get('team')}.",
        )
        yield await _check_app_token(settings, api)
        yield _check_scopes(settings, granted)
        if settings.app_token:
            yield await _check_home(settings, api)
        async for result in _check_channels(config, api, send_test=send_test):
            yield result
        async for result in check_people(settings, api):
            yield result


def _call_failure(check: str, error: SlackError, settings: SlackSettings) -> Result:
    """Return the result for a call that was rate limited, or got no usable answer from Slack."""
    if isinstance(error, RateLimitedError):
        return note(check, f"Unchecked. {error}", "Try again in a minute.")
    if proxy_for(settings.api_url):
        return problem(check, str(error), "Check the proxy in HTTPS_PROXY or HTTP_PROXY.")
    fix = "Check the network and slack.api_url. Behind a proxy, set HTTPS_PROXY."
    return problem(check, str(error), fix)


async def _check_app_token(settings: SlackSettings, api: SlackApi) -> Result:
    where = "under the app's Basic Information, with the scope connections:write."
    if not settings.app_token:
        text = "No app token is set. Alerts reach Slack, but commands and buttons do not work."
        return note("app token", text, f"Generate slack.app_token {where}")
    try:  # this call returns a socket URL, and opens no socket
        await api.call("apps.connections.open", app_token=settings.app_token.get_secret_value())
    except RefusedError as refusal:
        text = f"Slack refused slack.app_token ({refusal.code})."
        return problem("app token", text, f"Turn on Socket Mode, and generate a token {where}")
    except SlackError as error:
        return _call_failure("app token", error, settings)
    return ok("app token", "The token can open Socket Mode connections.")


def _check_scopes(settings: SlackSettings, header: str | None) -> Result:
    """Compare the granted scopes, from the X-OAuth-Scopes `header`, with the manifest's."""
    if header is None:
        text = "Unchecked, since Slack's answer did not list the scopes."
        return note("scopes", text, "Compare the app's scopes with `gpuward manifest`.")
    needed = manifest(settings, post_only=not settings.app_token)["oauth_config"]["scopes"]["bot"]
    granted = {scope.strip() for scope in header.split(",")}
    if missing := [scope for scope in needed if scope not in granted]:
        fix = "Add the missing scopes under the app's OAuth & Permissions, and reinstall the app."
        return problem("scopes", f"The app lacks {', '.join(missing)}.", fix)
    return ok("scopes", f"The app has all {len(needed)} scopes that it needs.")


async def _check_home(settings: SlackSettings, api: SlackApi) -> Result:
    """Check that the app has a Home tab. Slack reveals that only when a page is published.

    The page goes to one configured member, and the bot replaces it when they next open the tab.
    """
    fix = (
        "Paste the output of `gpuward manifest` into the app's App Manifest page. "
        "It turns on the Home tab and the event app_home_opened."
    )
    try:
        if (person := await _first_member(settings, api)) is None:
            text = "The Home tab is unchecked, since slack.admins and slack.users name no member."
            return note("app home", text, f"If the app has no Home tab: {fix}")
        await api.call("views.publish", user_id=person, view=reply_view(_HOME_TEST))
    except SlackError as error:
        if isinstance(error, RefusedError) and error.code == "not_enabled":
            return note("app home", "The app lacks the Home tab. Everything else works.", fix)
        return note("app home", f"The Home tab is unchecked. {error}", "Try again in a minute.")
    return ok("app home", "The Home tab is on. It stays empty without the event app_home_opened.")


async def _first_member(settings: SlackSettings, api: SlackApi) -> str | None:
    """Return the first of a few admins and users whom Slack knows. Raises `SlackError`."""
    entries = [e for e in (*settings.admins, *settings.users.values()) if not is_group_id(e)]
    for entry in entries[:_MAX_MEMBER_LOOKUPS]:
        try:
            if "@" in entry:
                return str((await api.call("users.lookupByEmail", email=entry))["user"]["id"])
            return str((await api.call("users.info", user=entry))["user"]["id"])
        except RefusedError as refusal:
            if refusal.code not in NOT_FOUND:
                raise
    return None


async def _check_channels(
    config: Config, api: SlackApi, *, send_test: bool
) -> AsyncIterator[Result]:
    """Check that the bot can post in the alert channel and the on-call channel."""
    settings = config.slack
    known_ids: dict[str, str] = {}  # by channel name, as the bot stored them when it posted
    with suppress(StateError):  # `check_state` reports an unusable database
        known_ids = await in_thread(lambda: remembered_channels(config.server.state_dir / DATABASE))
    channels = {settings.channel: "slack.channel"}
    if settings.oncall_channel:
        channels.setdefault(settings.oncall_channel, "slack.oncall_channel")
    for name, setting in channels.items():
        channel_id = name if is_channel_id(name) else known_ids.get(name)
        try:
            if send_test:
                channel_id = await _post_test(api, name, setting, config.collector.node)
                yield ok("test alert", f"Posted to {name}.")
            yield await _check_membership(api, name, setting, channel_id)
        except RefusedError as refusal:
            if refusal.code in _CHANNEL_FAULTS:
                yield _channel_fault(name, setting, refusal.code)
            else:
                fix = str(refusal).partition(". ")[2] or f"Check {setting}."
                yield problem("channel", f"{name}: Slack answered {refusal.code}.", fix)
        except SlackError as error:
            yield _call_failure("channel", error, settings)


async def _post_test(api: SlackApi, channel: str, setting: str, node: str) -> str:
    """Post a test alert, and return the channel's id."""
    explanation = (
        f"Someone ran gpuward doctor on {node}. Nothing is wrong: this channel is {setting}."
    )
    message = render(Card("Test alert from gpuward", "trouble", (explanation,)))
    answer = await api.call(
        "chat.postMessage", channel=channel, unfurl_links=False, unfurl_media=False, **message
    )
    return str(answer["channel"])


async def _check_membership(
    api: SlackApi, name: str, setting: str, channel_id: str | None
) -> Result:
    unchecked = note(
        "channel",
        f"{name} is unchecked, since only a post reveals its id.",
        "Run `gpuward doctor --send-test`.",
    )
    if channel_id is None:
        return unchecked
    if is_direct_channel(channel_id):
        return ok("channel", f"{name} is a direct message, which needs no invitation.")
    channel: Json = (await api.call("conversations.info", channel=channel_id))["channel"]
    if channel_id != name and channel.get("name") != name.lstrip("#").lower():
        # The channel was renamed, so the configured name may belong to another channel.
        return unchecked
    if channel.get("is_archived"):
        return _channel_fault(name, setting, "is_archived")
    if not channel.get("is_member"):
        return _channel_fault(name, setting, "not_in_channel")
    return ok("channel", f"The bot is a member of {name}.")


def _channel_fault(name: str, setting: str, code: str) -> Result:
    fault, fix = _CHANNEL_FAULTS[code]
    return problem("channel", f"{name} {fault}.", fix.format(setting=setting))
