"""What a collector's end of any link to another machine does."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from collectors.clock import Clock
from collectors.config import CollectorSettings
from collectors.events import BadEventError, Event, parse_event
from collectors.link import frames
from collectors.link.answering import answer_remote
from collectors.link.backlog import Backlog
from collectors.link.base import Ask
from collectors.link.frames import Call, Hello, Pong, Result
from collectors.link.redial import Redial
from collectors.link.skew import Skew, shifted

log = logging.getLogger(__name__)

BATCH_BYTES = 2**18
FLUSH_POLL_S = 0.05
_LONGEST_WAIT_S = 20.0
_GATHER_S = 0.03


class RemoteLink:
    def __init__(self, settings: CollectorSettings, now: Clock, ping_s: float) -> None:
        self._node, self._now, self._ping_s = settings.node, now, ping_s
        self._patience_s = frames.MISSED_PINGS * ping_s
        # No wait is so long that a restart of the bot looks like a silent node.
        longest_wait_s = min(_LONGEST_WAIT_S, max(1.0, 2 * settings.interval))
        self._redial = Redial(longest_wait_s, self._patience_s, "Keeping events, and trying again.")
        self._backlog, self._skew = Backlog(), Skew()
        self._has_news = asyncio.Event()
        self._answering: set[asyncio.Task[None]] = set()

    async def publish(self, event: Event) -> None:
        try:
            self._backlog.add(event)
        except ValueError as error:
            self._redial.say_once(event.type, f"Could not send a {event.type} event: {error}.")
        if self._backlog.dropped:
            self._redial.say_once("full", "The backlog is full. Dropping its oldest readings.")
        self._has_news.set()

    async def _wait_for_news(self) -> None:
        """And then for the rest of that poll's events, since each message costs both ends."""
        await self._has_news.wait()
        await asyncio.sleep(_GATHER_S)

    def _hello(self) -> Hello:
        return Hello(
            node=self._node,
            stream=self._backlog.stream,
            process=f"pid {os.getpid()} on {socket.gethostname()}",
            sent=self._now(),
            ping_s=self._ping_s,
        )

    def _note_connected(self, where: object) -> None:
        log.info("Connected to %s as %s.", where, self._node)
        self._backlog.dropped = 0
        self._redial.note_success()

    def _note_clock(self, pong: Pong) -> None:
        self._skew.note(asked=pong.sent, bot_time=pong.time, answered=self._now())

    def _start_answering(
        self, call: Call, answer: Ask, send: Callable[[Result], Awaitable[None]]
    ) -> None:
        async def respond() -> None:
            given = None
            if call.request is not None:
                given = await answer_remote(call.request, answer, self._skew.seconds)
            await send(Result(number=call.number, answer=given))

        # It outlives the connection: a step of a cancel is never left half done.
        task = asyncio.create_task(respond())
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    def _corrected(self, line: bytes) -> bytes:
        if not self._skew.seconds:
            return line
        with suppress(BadEventError):  # the bot will say what is wrong with it
            if event := parse_event(line):
                return shifted(event, self._skew.seconds).model_dump_json().encode()
        return line
