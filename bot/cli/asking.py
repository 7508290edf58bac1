"""Commands that ask a running bot."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from io import FileIO
from pathlib import Path

from bot.cancel.report import STOP_NOW
from bot.cards import Button, Card, Reply
from bot.cli.errors import FAILED, plain_errors
from bot.commands.offers import END_JOB, lists_trainings
from bot.config import load_config
from bot.http.client import BotClient, BotError, connect
from bot.terminal.text import as_menu, as_text, chosen
from collectors.host.lanes import in_thread

_NO_CHOICE = (
    "Nothing was changed. To cancel without being asked, pass --save, --after-checkpoint or --now."
)


def gpus(run: str, config_file: Path | None, url: str | None, *, as_json: bool) -> None:
    async def ask(bot: BotClient) -> None:
        if as_json:
            with suppress(BotError):  # it is no run's name, so it is asked as a subcommand
                print(json.dumps(await (bot.run(run) if run else bot.gpus()), indent=2))
                return
        _conclude(await bot.command("gpus", run), as_json=as_json)

    _with_bot(ask, config_file, url)


def cancel(
    run: str, way: str | None, config_file: Path | None, url: str | None, *, as_json: bool
) -> None:
    async def ask(bot: BotClient) -> None:
        reply = await bot.command("cancel", run)
        if reply.card.buttons:
            # A job's trainings must be seen before they are all ended.
            must_ask = way is None or lists_trainings(reply.card.buttons[0])
            button = (
                await _choose(reply.card, as_json=as_json) if must_ask else _preselected(reply, way)
            )
            reply = await bot.press(button) if button else reply
        while reply.card.buttons and not reply.cancel:  # a further question
            reply = await bot.press(await _choose(reply.card, as_json=as_json))
        while reply.cancel:
            if not as_json:
                print(
                    "Waiting for it to stop. Ctrl-C stops waiting, but not the cancel.", flush=True
                )
            reply = await bot.outcome(reply.cancel)
            if way or not reply.card.buttons:
                break
            reply = await bot.press(await _choose(reply.card, as_json=as_json))
        _conclude(reply, as_json=as_json)

    _with_bot(ask, config_file, url)


def _with_bot(
    ask: Callable[[BotClient], Awaitable[None]], config_file: Path | None, url: str | None
) -> None:
    async def session() -> None:
        config = load_config(config_file)
        async with connect(config.server, url, config.collector.ca_file) as bot:
            await ask(bot)

    with plain_errors(BotError):
        asyncio.run(session())


def _preselected(offer: Reply, way: str | None) -> Button | None:
    buttons = offer.card.buttons
    if buttons[0].action == END_JOB and way == "now":
        return buttons[0]
    if buttons[0].action == END_JOB:
        raise BotError(f"{offer.card.title[:-1]} with --now, or name one run in it to save.")
    if offer.cancel:  # one is under way already
        return next((each for each in buttons if (each.action, way) == (STOP_NOW, "now")), None)
    # If this way was not offered, the bot says why.
    return Button(str(way), str(way), next(b.value for b in buttons if b.action == "now"))


async def _choose(card: Card, *, as_json: bool) -> Button:
    question = f"{as_text(card)}\n{as_menu(card.buttons)}\nType a number, or Enter to leave it: "
    print(question, end="", file=sys.stderr if as_json else sys.stdout, flush=True)
    typed = b""
    if sys.stdin:  # it may be closed
        # Unbuffered: a daemon thread blocked in `sys.stdin` would abort Python's exit.
        with suppress(OSError), FileIO(0, closefd=False) as keyboard:
            typed = await in_thread(keyboard.readline)
    if button := chosen(card.buttons, typed.decode(errors="replace")):
        return button
    raise BotError(_NO_CHOICE)


def _conclude(reply: Reply, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"ok": not reply.failed} | asdict(reply.card), indent=2))
    elif reply.failed and not reply.cancel:
        raise BotError(reply.card.title)
    else:
        print(as_text(reply.card))
    if reply.failed:
        raise SystemExit(FAILED)
