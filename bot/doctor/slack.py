"""Slack: tokens, scopes and channels. No socket is opened: it would take a bot's commands."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from types import SimpleNamespace

import aiohttp

from bot.cards import Card
from bot.config import Config, SlackSettings
from bot.doctor.people import check_people
from bot.doctor.result import Result, note, ok, problem
from bot.slack.api import Json, RateLimitedError, RefusedError, SlackApi, SlackError, proxy_for
from bot.slack.blocks import render
from bot.slack.manifest import manifest
from bot.store.database import DATABASE, StateError
from bot.store.messages import remembered_channels
from collectors.host.lanes import in_thread

_CALL_S = 10
_CHANNEL_ID = re.compile(r"[CGD][A-Z0-9]+")
_INVITE = "Type /invite @gpuward in it."
_CHANNEL_FAULTS = {
    "channel_not_found": ("is not found", "Check {setting}. If it is private: " + _INVITE),
    "not_in_channel": ("does not have the bot as a member", _INVITE),
    "is_archived": ("is archived", "Unarchive it, or set {setting} to another."),
}


async def check_slack(config: Config, *, send_test: bool) -> AsyncIterator[Result]:
    settings = config.slack
    if not settings.bot_token:
        mend = "`gpuward manifest` shows how to get them."
        if send_test:
            yield problem("slack", "There are no tokens, so no test alert was sent.", mend)
        elif not config.collector.bot_url:
            yield note("slack", "There are no tokens, so alerts print in the terminal.", mend)
        return
    headers: dict[str, str] = {}

    async def keep_headers(
        _: aiohttp.ClientSession, __: SimpleNamespace, ended: aiohttp.TraceRequestEndParams
    ) -> None:
        headers.update({name.lower(): value for name, value in ended.response.headers.items()})

    trace = aiohttp.TraceConfig()
    trace.on_request_end.append(keep_headers)
    timeout = aiohttp.ClientTimeout(total=_CALL_S)
    async with aiohttp.ClientSession(timeout=timeout, trace_configs=[trace]) as session:
        api = SlackApi(settings, session)
        try:
            me = await api.call("auth.test")
        except RefusedError as refusal:
            mend = "Copy it again from the app's OAuth & Permissions page."
            yield problem("bot token", f"Slack refused slack.bot_token ({refusal.code}).", mend)
            yield await _app_token(settings, api)
            return
        except SlackError as error:
            yield _unanswered("slack", error, settings)
            return
        granted = headers.get("x-oauth-scopes")
        yield ok("bot token", f"It is @{me.get('user')} in the workspace {me.get('team')}.")
        yield await _app_token(settings, api)
        yield _scopes(settings, granted)
        async for result in _channels(config, api, send_test=send_test):
            yield result
        async for result in check_people(settings, api):
            yield result


def _unanswered(check: str, error: SlackError, settings: SlackSettings) -> Result:
    if isinstance(error, RateLimitedError):
        return note(check, f"Unchecked. {error}", "Try again in a minute.")
    if proxy_for(settings.api_url):
        return problem(check, str(error), "Check the proxy in HTTPS_PROXY or HTTP_PROXY.")
    mend = "Check the network and slack.api_url. Behind a proxy, set HTTPS_PROXY."
    return problem(check, str(error), mend)


async def _app_token(settings: SlackSettings, api: SlackApi) -> Result:
    where = "under the app's Basic Information, with the scope connections:write."
    if not settings.app_token:
        text = "There is none, so Slack gets alerts, but commands and buttons do not work."
        return note("app token", text, f"Generate slack.app_token {where}")
    try:  # this only asks for an address
        await api.call("apps.connections.open", app_token=settings.app_token.get_secret_value())
    except RefusedError as refusal:
        text = f"Slack refused slack.app_token ({refusal.code})."
        return problem("app token", text, f"Turn on Socket Mode, and generate one {where}")
    except SlackError as error:
        return _unanswered("app token", error, settings)
    return ok("app token", "It may open Socket Mode connections.")


def _scopes(settings: SlackSettings, header: str | None) -> Result:
    if header is None:
        text = "Unchecked, since Slack's answer did not list them."
        return note("scopes", text, "Compare the app's with `gpuward manifest`.")
    needed = manifest(settings, post_only=not settings.app_token)["oauth_config"]["scopes"]["bot"]
    granted = {scope.strip() for scope in header.split(",")}
    if missing := [scope for scope in needed if scope not in granted]:
        mend = "Add that under the app's OAuth & Permissions, and reinstall the app."
        return problem("scopes", f"The app lacks {', '.join(missing)}.", mend)
    return ok("scopes", f"The app has all {len(needed)} that it needs.")


async def _channels(config: Config, api: SlackApi, *, send_test: bool) -> AsyncIterator[Result]:
    settings, known = config.slack, {}
    with suppress(StateError):  # the check of the state folder tells of it
        known = await in_thread(lambda: remembered_channels(config.server.state_dir / DATABASE))
    channels = {settings.channel: "slack.channel"}
    if settings.oncall_channel:
        channels.setdefault(settings.oncall_channel, "slack.oncall_channel")
    for name, setting in channels.items():
        channel_id = name if _CHANNEL_ID.fullmatch(name) else known.get(name)
        try:
            if send_test:
                channel_id = await _post_test(api, name, setting, config.collector.node)
                yield ok("test alert", f"Posted to {name}.")
            yield await _membership(api, name, setting, channel_id)
        except RefusedError as refusal:
            if refusal.code in _CHANNEL_FAULTS:
                yield _channel_fault(name, setting, refusal.code)
            else:
                mend = str(refusal).partition(". ")[2] or f"Check {setting}."
                yield problem("channel", f"{name}: Slack answered {refusal.code}.", mend)
        except SlackError as error:
            yield _unanswered("channel", error, settings)


async def _post_test(api: SlackApi, channel: str, setting: str, node: str) -> str:
    why = f"Someone ran gpuward doctor on {node}. Nothing is wrong: this channel is {setting}."
    message = render(Card("Test alert from gpuward", "trouble", (why,)))
    answer = await api.call(
        "chat.postMessage", channel=channel, unfurl_links=False, unfurl_media=False, **message
    )
    return str(answer["channel"])


async def _membership(api: SlackApi, name: str, setting: str, channel_id: str | None) -> Result:
    unchecked = note(
        "channel",
        f"{name} is unchecked, since only a post reveals its id.",
        "Run `gpuward doctor --send-test`.",
    )
    if channel_id is None:
        return unchecked
    if channel_id.startswith("D"):
        return ok("channel", f"{name} is a direct message, which needs no invitation.")
    channel: Json = (await api.call("conversations.info", channel=channel_id))["channel"]
    if channel_id != name and channel.get("name") != name.lstrip("#").lower():
        return unchecked  # it was renamed, and the name may now be another channel's
    if channel.get("is_archived"):
        return _channel_fault(name, setting, "is_archived")
    if not channel.get("is_member"):
        return _channel_fault(name, setting, "not_in_channel")
    return ok("channel", f"The bot is a member of {name}.")


def _channel_fault(name: str, setting: str, code: str) -> Result:
    fault, mend = _CHANNEL_FAULTS[code]
    return problem("channel", f"{name} {fault}.", mend.format(setting=setting))
