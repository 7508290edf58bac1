"""Passes Slack's commands, clicks and Home tab visits to `Commands`, and sends the replies."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from xml.sax.saxutils import unescape

from slack_bolt.async_app import AsyncAck

from bot.alerts.messages import ACKNOWLEDGE
from bot.commands import preferences
from bot.commands.base import Caller
from bot.commands.home import MY_RUNS, home_cards
from bot.commands.router import REPLACING_ACTIONS, Commands
from bot.config import SlackSettings
from bot.slack.api import (
    BAD_BLOCKS,
    Json,
    OutcomeUnknownError,
    RefusedError,
    SlackApi,
    SlackError,
    UnreachableError,
)
from bot.slack.blocks import render, render_plainly
from bot.slack.bolt import SocketApp
from bot.slack.controls import pressed
from bot.slack.directory import Directory, UnconfirmedCaller
from bot.slack.home import SHOW_HOME, HomeTabs, Visit, home_view, reply_view
from bot.text.cards import Card, Reply
from collectors.common.backoff import next_delay_s

log = logging.getLogger(__name__)

# Slack accepts five posts to a response URL, within 30 minutes.
_RESPONSE_URL_VALID_S = 29 * 60
_MAX_RESPONSE_URL_USES = 5
# The home page itself shows the effect of these buttons, so their reply is not shown there.
_SHOWN_AT_HOME = frozenset({ACKNOWLEDGE, *preferences.ACTIONS})
_RETRY_S = 1.0  # the first back-off delay
# Slack's markup for a mention, as in <@U123|ana>, and for a link, as in <http://a.org|a.org>.
_MENTION = re.compile(r"<([@#!])([^<>|]*)(?:\|@?([^<>]*))?>")
_LINK = re.compile(r"<(?:[^<>|]*\|([^<>]*)|(?:\w+://|mailto:|tel:)?([^<>]*))>")
_PUNCTUATION = str.maketrans(
    {"“": '"', "”": '"', "‘": "'", "’": "'", "—": "--", "\xa0": " ", "\u200b": "", "\ufeff": ""}
)
_INTERNAL_ERROR_REPLY = Reply(
    Card("gpuward could not do that; its log says why. Try again.", "trouble"), failed=True
)
_MAYBE_SHARED = Card("Slack did not confirm the post. If it is not shown here, press Share again.")
_UNCONFIRMED_RUNS = Card("Slack could not say who you are just now. Press Refresh.")
_UNCONFIRMED_NOTE = "Slack could not say who you are just now. If you have permission, try again."


def as_typed(text: str) -> str:
    """Undo Slack's changes to typed text: mentions, links, HTML entities and smart punctuation."""
    text = _MENTION.sub(_as_name, text)
    text = _LINK.sub(lambda link: link[1] or link[2] or "", text)
    return unescape(text).translate(_PUNCTUATION)


def _as_name(mention: re.Match[str]) -> str:
    """Return a mention of a member, channel or group as plain text."""
    sigil, slack_id, label = mention.groups()
    if sigil == "@":
        # A member is identified by id, because anyone can take any display name.
        return f"@{slack_id}"
    if sigil == "#":
        return f"#{label or slack_id}"
    return f"@{label or slack_id}"  # a user group, or a broadcast such as @here


class Listeners:
    """The handlers for slash commands, clicks and events, registered on the Bolt app `app`.

    Each handler acknowledges at once, as Slack requires, and replies from a separate task.
    """

    def __init__(
        self, settings: SlackSettings, api: SlackApi, directory: Directory, commands: Commands
    ) -> None:
        self._api, self._directory, self._commands = api, directory, commands
        self._command_names = {settings.gpus_command: "gpus", settings.cancel_command: "cancel"}
        self._homes = HomeTabs(api)
        self.app = SocketApp(api)
        self.app.event("app_home_opened")(self._on_home_opened)
        self.app.command(re.compile(".*"))(self._on_command)
        self.app.action(re.compile(".*"))(self._on_click)

    async def _on_command(self, ack: AsyncAck, command: Json) -> None:
        await ack()
        self.app.start_answering(self._answer_command(command))

    async def _on_click(self, ack: AsyncAck, body: Json, action: Json) -> None:
        await ack()
        if body["container"].get("type") == "view":
            visit = self._homes.visit(body["user"]["id"])
            self.app.start_answering(self._answer_click_at_home(visit, body["user"], action))
        else:
            self.app.start_answering(self._answer_click(body, action))

    async def _on_home_opened(self, event: Json) -> None:
        if event.get("tab") == "home":  # the event also reports the Messages tab
            person = event["user"]
            self.app.start_answering(self._show_home(self._homes.visit(person), person))

    async def _answer_command(self, command: Json) -> None:
        if name := self._command_names.get(command["command"]):
            text = as_typed(command.get("text") or "")
        else:  # the app has a slash command that the settings do not name
            name, text = "gpus", "help"
        reply = await self._reply(
            command["user_id"],
            command.get("user_name"),
            lambda caller: self._commands.run(name, text, caller),
        )
        await _ResponseUrl(self._api, command["response_url"]).send(reply.card, {})

    async def _answer_click(self, body: Json, action: Json) -> None:
        action_id, value = pressed(action)
        url = _ResponseUrl(self._api, body["response_url"])
        reply = await self._press(body["user"], action_id, value)
        # The reply may replace a private message, but never a message that others can see.
        is_private = body["container"].get("is_ephemeral", False)
        replaces = is_private and action_id in REPLACING_ACTIONS
        if reply.failed and action_id in preferences.ACTIONS:
            replaces = False  # the settings stay, for another try
        options: Json = {"replace_original": replaces}
        if reply.shared:
            options["response_type"] = "in_channel"
        await url.send(reply.card, options)
        if replaces and (outcome := await self._outcome(reply)):
            await url.send(outcome.card, {"replace_original": True})

    async def _answer_click_at_home(self, visit: Visit, user: Json, action: Json) -> None:
        action_id, value = pressed(action)
        reply = None if action_id == SHOW_HOME else await self._press(user, action_id, value)
        if reply is None or (action_id in _SHOWN_AT_HOME and not reply.failed):
            await self._show_home(visit, user["id"])
            return
        await visit.show(reply_view(reply.card))
        if outcome := await self._outcome(reply):
            await visit.show(reply_view(outcome.card))

    async def _show_home(self, visit: Visit, person: str) -> None:
        try:
            caller = await self._directory.caller(person, person)
            cards = home_cards(self._commands.context, caller)
            if isinstance(caller, UnconfirmedCaller) and not caller.accounts:
                cards[MY_RUNS] = _UNCONFIRMED_RUNS
            view = home_view(cards)
        except Exception:
            log.exception("A Home tab could not be built.")
            view = reply_view(_INTERNAL_ERROR_REPLY.card)
        await visit.show(view)

    async def _press(self, user: Json, action_id: str, value: str) -> Reply:
        return await self._reply(
            user["id"],
            user.get("username"),
            lambda caller: self._commands.press(action_id, value, caller),
        )

    async def _outcome(self, reply: Reply) -> Reply | None:
        """Wait for the outcome of the reply's cancel, for as long as a response URL lasts.

        Returns None if there is nothing new to show.
        """
        if reply.cancel:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESPONSE_URL_VALID_S):
                    outcome = await self._commands.outcome(reply.cancel)
                return None if outcome == reply else outcome
        return None

    async def _reply(
        self, person: str, name: str | None, answer: Callable[[Caller], Awaitable[Reply]]
    ) -> Reply:
        """Identify the member and run `answer` for them. An exception becomes an error reply."""
        try:
            caller = await self._directory.caller(person, name or person)
            reply = await answer(caller)
        except Exception:
            log.exception("A command failed.")
            return _INTERNAL_ERROR_REPLY
        if reply.failed and not reply.cancel and isinstance(caller, UnconfirmedCaller):
            card = replace(reply.card, lines=(*reply.card.lines, _UNCONFIRMED_NOTE))
            return replace(reply, card=card)
        return reply


class _ResponseUrl:
    """The URL that takes replies to one command or click, with a count of its uses.

    A private post whose outcome is unknown is repeated, since a duplicate does no harm. A post that
    everyone sees is not: the person who shared it is told instead.
    """

    def __init__(self, api: SlackApi, url: str) -> None:
        self._api, self._url, self._uses = api, url, 0

    async def send(self, card: Card, options: Json) -> None:
        """Post the card, as plain text if Slack rejects its blocks. A failure is only logged."""
        renderer = render
        delay_s = 0.0
        while self._uses < _MAX_RESPONSE_URL_USES:
            self._uses += 1
            try:
                payload = renderer(card) | {"response_type": "ephemeral"} | options
                await self._api.respond(self._url, payload)
                return
            except SlackError as error:
                blocks_rejected = isinstance(error, RefusedError) and error.code in BAD_BLOCKS
                # Retries leave the last use free, for a cancel's outcome.
                can_retry = self._uses < _MAX_RESPONSE_URL_USES - 1
                is_shared = options.get("response_type") == "in_channel"
                if blocks_rejected and renderer is render:
                    renderer = render_plainly
                elif isinstance(error, OutcomeUnknownError) and is_shared:
                    card, options = _MAYBE_SHARED, {"replace_original": False}
                elif isinstance(error, OutcomeUnknownError | UnreachableError) and can_retry:
                    delay_s = next_delay_s(delay_s, first_s=_RETRY_S)
                    await asyncio.sleep(delay_s)
                else:
                    log.warning("Could not answer a command: %s", error)
                    return
