"""Slash commands and clicks, translated for `Commands`."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from xml.sax.saxutils import unescape

from slack_bolt.async_app import AsyncAck

from bot.cards import Card, Reply
from bot.commands.base import Caller
from bot.commands.router import ANSWERS, Commands
from bot.config import SlackSettings
from bot.slack.api import BAD_BLOCKS, Json, RefusedError, SlackApi, SlackError, UncertainError
from bot.slack.blocks import render, render_plainly
from bot.slack.bolt import SocketApp
from bot.slack.directory import Directory, UnconfirmedCaller

log = logging.getLogger(__name__)

_RESPONSE_URL_LIFE_S = 29 * 60
_RESPONSE_URL_USES = 5
_RETRY_S = 1.0
_MENTION = re.compile(r"<([@#!])([^<>|]*)(?:\|@?([^<>]*))?>")
_LINK = re.compile(r"<(?:[^<>|]*\|([^<>]*)|(?:\w+://|mailto:|tel:)?([^<>]*))>")
_PUNCTUATION = str.maketrans(
    {"“": '"', "”": '"', "‘": "'", "’": "'", "—": "--", "\xa0": " ", "\u200b": "", "\ufeff": ""}
)
_BROKEN = Reply(Card("gpuward could not do that; its log says why. Try again.", "trouble"), True)
_UNCONFIRMED = "Slack could not say who you are just now. If you have the right, try again."


def as_typed(text: str) -> str:
    """Undo what Slack does to typed text: mentions, links, entities and clever punctuation."""
    text = _MENTION.sub(_as_name, text)
    text = _LINK.sub(lambda link: link[1] or link[2] or "", text)
    return unescape(text).translate(_PUNCTUATION)


def _as_name(mention: re.Match[str]) -> str:
    """A person keeps their id, since anyone can take any display name."""
    kind, key, label = mention.groups()
    return f"@{key}" if kind == "@" else f"{kind.replace('!', '@')}{label or key}"


class Listeners:
    def __init__(
        self, settings: SlackSettings, api: SlackApi, directory: Directory, commands: Commands
    ) -> None:
        self._api, self._directory, self._commands = api, directory, commands
        self._names = {settings.gpus_command: "gpus", settings.cancel_command: "cancel"}
        self.app = SocketApp(api)
        self.app.command(re.compile(".*"))(self._on_command)
        self.app.action(re.compile(".*"))(self._on_click)

    async def _on_command(self, ack: AsyncAck, command: Json) -> None:
        await ack()
        self.app.start_answering(self._answer_command(command))

    async def _on_click(self, ack: AsyncAck, body: Json, action: Json) -> None:
        await ack()
        self.app.start_answering(self._answer_click(body, action))

    async def _answer_command(self, command: Json) -> None:
        name, text = self._names.get(command["command"]), as_typed(command.get("text") or "")
        reply = await self._reply(
            command["user_id"],
            command.get("user_name"),
            lambda caller: self._commands.run(name or "gpus", text if name else "help", caller),
        )
        await _ResponseUrl(self._api, command["response_url"]).send(reply.card, {})

    async def _answer_click(self, body: Json, action: Json) -> None:
        pressed, url = action["action_id"], _ResponseUrl(self._api, body["response_url"])
        reply = await self._reply(
            body["user"]["id"],
            body["user"].get("username"),
            lambda caller: self._commands.press(pressed, action.get("value", ""), caller),
        )
        # A private question gives way to its answer. A shared message must stay as it is.
        is_private = body["container"].get("is_ephemeral", False)
        replaces = is_private and pressed in ANSWERS
        audience = {"response_type": "in_channel"} if reply.shared else {}
        await url.send(reply.card, {"replace_original": replaces} | audience)
        if replaces and reply.cancel:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESPONSE_URL_LIFE_S):
                    outcome = await self._commands.outcome(reply.cancel)
                if outcome != reply:
                    await url.send(outcome.card, {"replace_original": True})

    async def _reply(
        self, person: str, name: str | None, answer: Callable[[Caller], Awaitable[Reply]]
    ) -> Reply:
        try:
            caller = await self._directory.caller(person, name or person)
            reply = await answer(caller)
        except Exception:
            log.exception("A command failed.")
            return _BROKEN
        if reply.failed and not reply.cancel and isinstance(caller, UnconfirmedCaller):
            return replace(reply, card=replace(reply.card, lines=(*reply.card.lines, _UNCONFIRMED)))
        return reply


class _ResponseUrl:
    """Answers are private, so a second copy after a lost answer does no harm."""

    def __init__(self, api: SlackApi, url: str) -> None:
        self._api, self._url, self._uses = api, url, 0

    async def send(self, card: Card, options: Json) -> None:
        draw, delay_s = render, _RETRY_S
        while self._uses < _RESPONSE_URL_USES:
            self._uses += 1
            try:
                payload = draw(card) | {"response_type": "ephemeral"} | options
                await self._api.respond(self._url, payload)
                return
            except SlackError as error:
                if isinstance(error, RefusedError) and error.code in BAD_BLOCKS and draw is render:
                    draw = render_plainly
                elif isinstance(error, UncertainError) and self._uses < _RESPONSE_URL_USES - 1:
                    await asyncio.sleep(delay_s)
                    delay_s *= 2
                else:
                    log.warning("Could not answer a command: %s", error)
                    return
