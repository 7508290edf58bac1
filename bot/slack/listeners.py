"""Slash commands and clicks, translated for `Commands`."""

import asyncio
import html
import logging
import re
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from slack_bolt.async_app import AsyncAck, AsyncApp
from slack_bolt.authorization import AuthorizeResult

from bot.cancel.report import CALL_OFF, STOP_NOW
from bot.cards import Card, Reply
from bot.commands.cancelling import LABELS
from bot.commands.router import Commands
from bot.config import SlackSettings
from bot.slack.api import Json, SlackApi, SlackError
from bot.slack.blocks import render
from bot.slack.directory import Directory

log = logging.getLogger(__name__)

_RESPONSE_URL_LIFE_S = 29 * 60
_LINK = re.compile(r"<(?![@#!])(?:[^<>|]*\|([^<>]*)|(?:\w+://)?([^<>]*))>")
_BROKEN = Reply(Card("gpuward could not do that; its log says why. Try again.", "trouble"), True)


def as_typed(text: str) -> str:
    """Undo what Slack does to typed text: links, entities and clever punctuation."""
    text = _LINK.sub(lambda link: link[1] or link[2] or "", text)
    return html.unescape(text).replace("\N{EM DASH}", "--")


class Listeners:
    def __init__(
        self, settings: SlackSettings, api: SlackApi, directory: Directory, commands: Commands
    ) -> None:
        self._api, self._directory, self._commands = api, directory, commands
        self._names = {settings.gpus_command: "gpus", settings.cancel_command: "cancel"}
        self.app = AsyncApp(
            client=api.client,
            authorize=self._authorize,
            request_verification_enabled=False,  # the socket is already authenticated
        )
        self.app.command(re.compile(".*"))(self._on_command)
        self.app.action(re.compile(".*"))(self._on_click)

    async def _authorize(self) -> AuthorizeResult:
        # Bolt's own calls auth.test on the first command, and a 503 tells people to reinstall.
        return AuthorizeResult(enterprise_id=None, team_id=None, bot_token=self._api.client.token)

    async def _on_command(self, ack: AsyncAck, command: dict[str, Any]) -> None:
        await ack()

        async def answer() -> Reply:
            caller = await self._directory.caller(command["user_id"], command["user_name"])
            name, text = self._names.get(command["command"]), as_typed(command.get("text") or "")
            return await self._commands.run(name or "gpus", text if name else "help", caller)

        await self._respond(command["response_url"], await _safely(answer()), {})

    async def _on_click(self, ack: AsyncAck, body: dict[str, Any], action: dict[str, Any]) -> None:
        await ack()
        user, url = body["user"], body["response_url"]

        async def answer() -> Reply:
            caller = await self._directory.caller(user["id"], user.get("username", user["id"]))
            return await self._commands.press(action["action_id"], action.get("value", ""), caller)

        reply = await _safely(answer())
        # A private question gives way to its answer. A shared message must stay as it is.
        is_private = body["container"].get("is_ephemeral", False)
        replaces = is_private and action["action_id"] in (*LABELS, STOP_NOW, CALL_OFF)
        await self._respond(url, reply, {"replace_original": replaces})
        if replaces and reply.cancel:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESPONSE_URL_LIFE_S):
                    outcome = await self._commands.outcome(reply.cancel)
                if outcome != reply:
                    await self._respond(url, outcome, {"replace_original": True})

    async def _respond(self, url: str, reply: Reply, options: Json) -> None:
        try:
            await self._api.respond(
                url, render(reply.card) | {"response_type": "ephemeral"} | options
            )
        except SlackError as error:
            log.warning("Could not answer a command: %s", error)


async def _safely(answer: Awaitable[Reply]) -> Reply:
    try:
        return await answer
    except Exception:
        log.exception("A command failed.")
        return _BROKEN
