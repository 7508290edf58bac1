"""`gpuward gpus`, `cancel` and `restart`: the commands that talk to a running bot."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from io import FileIO
from pathlib import Path

from bot.cancel.report import STOP_NOW
from bot.cli.errors import FAILED, plain_errors
from bot.commands.cancel_prompts import END_JOB, lists_trainings
from bot.commands.restart import RESTART_NOW, SAVE_AND_RESTART
from bot.config import load_config
from bot.http.client import BotClient, BotError, connect
from bot.terminal.text import as_menu, as_text, match_button
from bot.text.cards import Button, Card, Reply
from collectors.host.lanes import in_thread

_OTHER_WAYS = "To choose another way, press Ctrl-C and run the command again with no flag."
_NO_CHOICE = (
    "Nothing was changed. To cancel without being asked, pass --save, --after-checkpoint or --now."
)
_NO_RESTART_CHOICE = "Nothing was changed. To restart without being asked, pass --save or --now."


def gpus(run: str, config_file: Path | None, url: str | None, *, as_json: bool) -> None:
    """Print the bot's answer to `/gpus`. `run` is any words that the command takes, or empty."""

    async def ask(bot: BotClient) -> None:
        if as_json:
            # If the words name no run, they are sent below as a subcommand or a node's name.
            with suppress(BotError):
                print(json.dumps(await (bot.run(run) if run else bot.gpus()), indent=2))
                return
        _print_reply(await bot.command("gpus", run), as_json=as_json)

    with_bot(ask, config_file, url)


def cancel(
    run: str, way: str | None, config_file: Path | None, url: str | None, *, as_json: bool
) -> None:
    """Cancel a run through the bot, and wait for the outcome.

    `way` is "save", "next_checkpoint" or "now". If it is None, the user chooses from a menu.
    """

    async def ask(bot: BotClient) -> None:
        reply = await bot.command("cancel", run)
        if reply.card.buttons:
            # Before a run that the user did not name is stopped, they must see it listed.
            button: Button | None
            if way is None or lists_trainings(reply.card.buttons[0]):
                button = await _prompt(reply.card, as_json=as_json)
            else:
                button = _button_for_way(reply, way)
            if button:
                reply = await bot.press(button)
        while reply.card.buttons and not reply.cancel:  # the bot has another question
            reply = await bot.press(await _prompt(reply.card, as_json=as_json))
        while reply.cancel:  # the id of a cancel that is in progress
            if not as_json:
                print(
                    "Waiting for it to stop. Ctrl-C stops waiting, but not the cancel.", flush=True
                )
            reply = await bot.outcome(reply.cancel, or_overdue=True)
            if reply.cancel and reply.card.buttons and not reply.failed:  # it is still waiting
                print(f"{as_text(reply.card)}\n{_OTHER_WAYS}", file=sys.stderr, flush=True)
                reply = await bot.outcome(reply.cancel)
            if way or not reply.card.buttons:
                break
            reply = await bot.press(await _prompt(reply.card, as_json=as_json))
        _print_reply(reply, as_json=as_json)

    with_bot(ask, config_file, url)


def restart(
    run: str, way: str | None, config_file: Path | None, url: str | None, *, as_json: bool
) -> None:
    """Restart a run through the bot, and wait until it has resumed.

    `way` is "save" or "now". If it is None, the user chooses from a menu.
    """

    async def choose(card: Card) -> Button:
        return await _prompt(card, as_json=as_json, no_choice=_NO_RESTART_CHOICE)

    async def ask(bot: BotClient) -> None:
        reply = await bot.command("gpus", f"restart {run}")
        if reply.card.buttons and not reply.cancel:
            button = _restart_button(reply.card, way) if way else await choose(reply.card)
            reply = await bot.press(button)
        while reply.cancel:
            if not as_json:
                print("Waiting for it. Ctrl-C stops waiting, but not the restart.", flush=True)
            reply = await bot.outcome(reply.cancel)
            if way or not reply.card.buttons:
                break
            reply = await bot.press(await choose(reply.card))
        _print_reply(reply, as_json=as_json)

    with_bot(ask, config_file, url)


def _restart_button(offer: Card, way: str) -> Button:
    """The offer's button for a flag. If it has none, the bot explains why when it is pressed."""
    run_id = offer.buttons[0].value
    return Button(way, SAVE_AND_RESTART if way == "save" else RESTART_NOW, run_id)


def with_bot(
    ask: Callable[[BotClient], Awaitable[None]], config_file: Path | None, url: str | None
) -> None:
    """Connect to the bot and run `ask`. A BotError is printed, and gives exit status 1."""

    async def session() -> None:
        config = load_config(config_file)
        async with connect(config.server, url, config.collector.ca_file) as bot:
            await ask(bot)

    with plain_errors(BotError):
        asyncio.run(session())


def _button_for_way(offer: Reply, way: str | None) -> Button | None:
    """Return the button that the flag stands for, or None if there is nothing to press."""
    buttons = offer.card.buttons
    if buttons[0].action == END_JOB and way == "now":
        return buttons[0]
    if buttons[0].action == END_JOB:
        raise BotError(f"{offer.card.title[:-1]} with --now, or name one run in it to save.")
    if offer.cancel:  # a cancel is already in progress, and only its own buttons can change it
        action = STOP_NOW if way == "now" else way
        return next((button for button in buttons if button.action == action), None)
    # The button is made up here, so that the bot explains why if it did not offer this way.
    target = next(button.value for button in buttons if button.action == "now")
    return Button(str(way), str(way), target)


async def _prompt(card: Card, *, as_json: bool, no_choice: str = _NO_CHOICE) -> Button:
    """Show the card's buttons as a menu and return the user's choice, or raise BotError."""
    menu = as_menu(card.buttons)
    question = f"{as_text(card)}\n{menu}\nType a number, or press Enter to quit: "
    print(question, end="", file=sys.stderr if as_json else sys.stdout, flush=True)
    typed = b""
    if sys.stdin:  # None if standard input is closed
        # Read without a buffer. A daemon thread that is blocked in `sys.stdin` holds the buffer's
        # lock, which makes Python abort at exit.
        with suppress(OSError), FileIO(0, closefd=False) as keyboard:
            typed = await in_thread(keyboard.readline)
    if button := match_button(card.buttons, typed.decode(errors="replace")):
        return button
    raise BotError(no_choice)


def _print_reply(reply: Reply, *, as_json: bool) -> None:
    """Print the bot's last reply, and exit with status 1 if it reports a failure."""
    if as_json:
        print(json.dumps({"ok": not reply.failed} | asdict(reply.card), indent=2))
    elif reply.failed and not reply.cancel:
        raise BotError(reply.card.title)
    else:
        print(as_text(reply.card))
    if reply.failed:
        raise SystemExit(FAILED)
