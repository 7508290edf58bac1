"""Printing alerts, and taking typed commands."""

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

from bot.cards import Button, Card, Reply
from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.store.messages import PRINTED, Message, Posted
from bot.terminal.text import as_menu, as_text, chosen


def operator() -> Caller:
    """Whoever started the bot is an admin at its terminal."""
    name = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have no name
        name = getpass.getuser()
    return Caller(name, frozenset({name}), admin=True)


def show(card: Card, footer: str = "") -> None:
    colour = sys.stdout.isatty() and "NO_COLOR" not in os.environ
    with suppress(OSError):  # a closed terminal must not stop the watch
        text = f"[{time.strftime('%H:%M:%S')}] {as_text(card, colour=colour)}"
        print(f"{text}\n  {footer}" if footer else text, end="\n\n", flush=True)


class Console:
    def __init__(self, commands: Commands) -> None:
        self._commands, self._caller = commands, operator()
        self._menu: tuple[Button, ...] = ()

    async def deliver(self, message: Message, thread: Posted | None) -> Posted:
        # A reply in a thread only repeats what its edited message says.
        if thread is None:
            card = message.notice.card
            # An alert must not renumber a question that someone is answering.
            needs_answer = any(button.style for button in card.buttons)
            show(card, "Type /cancel and the run's name to choose." if needs_answer else "")
        return PRINTED

    async def run(self) -> None:
        """Take commands for as long as there is input."""
        lines: asyncio.Queue[str] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        # Reading the terminal from the background would otherwise stop the whole process.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        put = lambda line: loop.call_soon_threadsafe(lines.put_nowait, line)  # noqa: E731
        threading.Thread(target=_read_lines, args=(put,), daemon=True).start()
        while True:
            await self.enter(await lines.get())

    async def enter(self, line: str) -> None:
        word, _, rest = line.strip().partition(" ")
        if not word:
            return
        menu, self._menu = self._menu, ()
        command = word.lower().removeprefix("/")
        if button := chosen(menu, line):
            reply = await self._commands.press(button.action, button.value, self._caller)
            if reply.cancel:
                return  # the outbox prints each stage
        elif command in ("gpus", "cancel"):
            reply = await self._commands.run(command, rest, self._caller)
        elif menu:
            reply = Reply(Card("That is none of the choices, so nothing was changed."))
        else:
            reply = await self._commands.run("gpus", "help", self._caller)
        self._menu = reply.card.buttons
        show(reply.card, f"Type a number: {as_menu(self._menu)}" if self._menu else "")


def _read_lines(put: Callable[[str], object]) -> None:
    """By descriptor: a daemon thread blocked in `sys.stdin` would abort Python's exit."""
    unfinished = b""
    while sys.stdin is not None:
        try:
            data = os.read(0, 4096)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EAGAIN):
                return
            time.sleep(1)  # in the background, for now
            continue
        *lines, unfinished = (unfinished + (data or b"\n")).split(b"\n")
        with suppress(RuntimeError):  # the loop has closed
            for line in lines:
                put(line.decode(errors="replace"))
        if not data:
            return
