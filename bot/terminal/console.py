"""Prints notices in the terminal, and runs the commands that are typed there."""

import asyncio
import errno
import getpass
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.store.messages import PRINTED, Message, Posted
from bot.terminal.text import as_menu, as_text, choices, match_button
from bot.text.cards import Button, Card, Reply


def operator() -> Caller:
    """Return the caller for typed commands: the account that started the bot, as an admin."""
    name = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have no name
        name = getpass.getuser()
    return Caller(name, frozenset({name}), admin=True)


def show(card: Card, footer: str = "") -> None:
    """Print the card with the time of day, and `footer` below it."""
    colour = sys.stdout.isatty() and "NO_COLOR" not in os.environ
    text = f"[{time.strftime('%H:%M:%S')}] {as_text(card, colour=colour)}"
    if footer:
        text += f"\n  {footer}"
    with suppress(OSError):  # a closed terminal must not stop the bot
        print(text, end="\n\n", flush=True)


class Console:
    """The `Receiver` for the terminal, which also reads commands from standard input.

    The buttons of the latest reply form a numbered menu, from which the next line can choose.
    """

    def __init__(self, commands: Commands) -> None:
        self._commands, self._caller = commands, operator()
        self._menu: tuple[Button, ...] = ()

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        """Print the message, unless it is a reply in a thread.

        An edited message is printed again, so a reply in its thread would only repeat it.
        """
        if thread is None:
            card = message.notice.card
            # A notice's buttons never become the menu, because someone may be choosing from the
            # current menu. Only the buttons of a cancel have a style.
            needs_answer = any(button.style for button in card.buttons)
            show(card, "Type /cancel and the run's name to choose." if needs_answer else "")
        return PRINTED

    async def run(self) -> None:
        """Run each line of standard input as a command, until cancelled."""
        lines: asyncio.Queue[str] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        # A background process that reads its terminal gets SIGTTIN, which would suspend the bot.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)

        def put(line: str) -> None:
            loop.call_soon_threadsafe(lines.put_nowait, line)

        threading.Thread(target=_read_lines, args=(put,), daemon=True).start()
        while True:
            await self.enter(await lines.get())

    async def enter(self, line: str) -> None:
        """Handle one typed line, which is a command or a choice from the menu."""
        word, _, rest = line.strip().partition(" ")
        if not word:
            return
        menu, self._menu = self._menu, ()
        command = word.lower().removeprefix("/")
        if button := match_button(menu, line):
            reply = await self._commands.press(button.action, button.value, self._caller)
            if reply.cancel:
                return  # each stage of the cancel is printed as a notice
        elif command in ("gpus", "cancel"):
            reply = await self._commands.run(command, rest, self._caller)
        elif menu:
            reply = Reply(Card("That is not one of the choices, so nothing was changed."))
        else:
            reply = await self._commands.run("gpus", "help", self._caller)
        self._menu = choices(reply.card)
        show(reply.card, f"Type a number: {as_menu(self._menu)}" if self._menu else "")


def _read_lines(put: Callable[[str], object]) -> None:
    """Pass each line of standard input to `put`, until the input ends.

    This reads the file descriptor directly. Python aborts at exit if a daemon thread is blocked
    in `sys.stdin`.
    """
    unfinished = b""
    while sys.stdin is not None:
        try:
            data = os.read(0, 4096)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EAGAIN):
                return
            time.sleep(1)  # the bot is in the background, or a non-blocking input is empty
            continue
        # At the end of the input, a newline completes the last line.
        *lines, unfinished = (unfinished + (data or b"\n")).split(b"\n")
        with suppress(RuntimeError):  # the event loop has closed
            for line in lines:
                put(line.decode(errors="replace"))
        if not data:
            return
