"""The collector's side of a link to the bot, shared by the WebSocket and NATS."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from collectors.common.clock import Clock
from collectors.config import CollectorSettings
from collectors.events import BadEventError, Event, parse_event
from collectors.link import frames
from collectors.link.backlog import Backlog
from collectors.link.base import Ask
from collectors.link.frames import Call, Hello, Pong, Result
from collectors.link.reconnect import Reconnector
from collectors.link.remote_requests import answer_remote
from collectors.link.skew import Skew, shifted

log = logging.getLogger(__name__)

BATCH_BYTES = 256 * 1024  # the target size of one message of events
FLUSH_POLL_S = 0.05  # how often `flush` checks whether the backlog is empty
_MAX_RECONNECT_WAIT_S = 20.0
_GATHER_S = 0.03  # how long to wait for more events before sending a message
# A heartbeat is ready before the GPU sample of the same poll. It waits for that sample, so that the
# bot reads one message and evaluates the node's rules once. The bot counts 2 s as late.
_MAX_HEARTBEAT_WAIT_S = 0.5


class RemoteLink:
    """The base class of both links. It buffers events, corrects clock skew and answers calls."""

    def __init__(self, settings: CollectorSettings, now: Clock, ping_s: float) -> None:
        self._node, self._now, self._ping_s = settings.node, now, ping_s
        self._timeout_s = frames.MISSED_PINGS * ping_s
        # Reconnect soon enough that a restarted bot does not take this node to be down.
        max_wait_s = min(_MAX_RECONNECT_WAIT_S, max(1.0, 2 * settings.interval))
        self._reconnector = Reconnector(
            max_wait_s, self._timeout_s, "Keeping events, and trying again."
        )
        self._backlog, self._skew = Backlog(), Skew()
        self._has_new_events = asyncio.Event()
        self._heartbeat_wait_s = min(_MAX_HEARTBEAT_WAIT_S, settings.interval / 10)
        self._heartbeat_timer: asyncio.TimerHandle | None = None
        self._answer_tasks: set[asyncio.Task[None]] = set()

    async def publish(self, event: Event) -> None:
        """Add the event to the backlog for sending. An unsendable event is logged and dropped."""
        try:
            self._backlog.add(event)
        except ValueError as error:
            self._reconnector.log_once(event.type, f"Could not send a {event.type} event: {error}.")
        if self._backlog.dropped:
            self._reconnector.log_once("full", "The backlog is full. Dropping its oldest readings.")
        if event.type != "heartbeat":
            self._wake_sender()
        elif self._heartbeat_timer is None:
            loop = asyncio.get_running_loop()
            self._heartbeat_timer = loop.call_later(self._heartbeat_wait_s, self._wake_sender)

    def _wake_sender(self) -> None:
        if self._heartbeat_timer:
            self._heartbeat_timer.cancel()
        self._heartbeat_timer = None
        self._has_new_events.set()

    async def _wait_for_events(self) -> None:
        """Wait for a new event, and then briefly for the other events of the same poll.

        Sending them together saves CPU time at both ends.
        """
        await self._has_new_events.wait()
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
        self._reconnector.note_success()

    def _note_clock(self, pong: Pong) -> None:
        """Update the estimate of clock skew from a pong that has just arrived."""
        self._skew.note(asked=pong.sent, bot_time=pong.time, answered=self._now())

    def _start_answering(
        self, call: Call, answer: Ask, send: Callable[[Result], Awaitable[None]]
    ) -> None:
        """Answer the call in a background task, which passes the result to `send`."""

        async def respond() -> None:
            reply = None
            if call.request is not None:
                reply = await answer_remote(call.request, answer, self._skew.seconds)
            await send(Result(number=call.number, answer=reply))

        # The task outlives the connection, so a disconnect never leaves a cancel step half done.
        task = asyncio.create_task(respond())
        self._answer_tasks.add(task)
        task.add_done_callback(self._answer_tasks.discard)

    def _on_bot_clock(self, line: bytes) -> bytes:
        """Return the encoded event with its times converted to the bot's clock."""
        if not self._skew.seconds:
            return line
        with suppress(BadEventError):  # send an invalid event unchanged: the bot logs the problem
            if event := parse_event(line):
                return shifted(event, self._skew.seconds).model_dump_json().encode()
        return line
