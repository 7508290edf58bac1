"""The bot's end of the collectors' WebSockets."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from aiohttp import WSMsgType, web

from bot.bus import Bus
from bot.cards import harmless
from bot.state.admission import Pace, own_events
from collectors.link import frames
from collectors.link.frames import Frame, Hello, Ping, Pong, Refused, Result
from collectors.link.peer import UNREADABLE, Peer

log = logging.getLogger(__name__)

_HELLO_S = 10.0
# Longer than the collector waits, so that it is the one to hang up and call again.
_SILENCE_S = (frames.MISSED_PINGS + 1) * frames.PING_S
_SWEEP_S = 5.0


class _Connection(Peer):
    def __init__(
        self, bus: Bus, request: web.Request, socket: web.WebSocketResponse, hello: Hello
    ) -> None:
        super().__init__(hello, partial(_send, socket))
        self._bus, self._request, self._socket = bus, request, socket
        self._latest_seq, self._pace = -1, Pace()
        self._complained = self._dropped = False
        self.listening_since: float | None = None

    async def serve(self, waited_s: float) -> None:
        await self._pong(self.hello.sent + waited_s)  # or the wait would pass for clock skew
        while not self._dropped:
            self.listening_since = self._bus.clock()
            message = await self._socket.receive()
            self.listening_since = None
            if message.type is WSMsgType.BINARY:
                await self._take_events(message.data)
            elif message.type is WSMsgType.TEXT:
                await self._take_frame(frames.parse_frame(message.data))
            else:
                return
            # One that sends too much is read more slowly, and so loses nothing.
            self._pace.spend(len(message.data))
            if wait_s := self._pace.wait_s(self._bus.clock()):
                await asyncio.sleep(wait_s)

    def drop(self) -> None:
        """At once: a dead peer would never answer a polite goodbye."""
        self._dropped = True
        super().drop()
        if transport := self._request.transport:
            transport.abort()

    async def _take_frame(self, frame: Frame | None) -> None:
        if isinstance(frame, Ping):
            await self._pong(frame.sent)
        elif isinstance(frame, Result):
            self.take(frame)

    async def _take_events(self, lines: bytes) -> None:
        cluster, now = self._bus.engine.cluster, self._bus.clock()
        for event in own_events(cluster, self.hello.node, lines, now, self._complain):
            if self._dropped:
                break
            self._latest_seq = self._latest_seq if event.seq is None else event.seq
            await self._bus.publish(event)
        await asyncio.sleep(0)  # one node's backlog must not starve the others

    async def _pong(self, sent: float) -> None:
        # What is only queued is not acknowledged: a bot that is stopping would lose it.
        node = self._bus.engine.cluster.nodes.get(self.hello.node)
        if node is None:  # the site ignores it
            applied = self._latest_seq
        else:
            applied = node.seq if node.stream == self.hello.stream else -1
        await _send(self._socket, Pong(sent=sent, time=self._bus.clock(), applied=applied))

    def _complain(self, problem: str) -> None:
        if not self._complained:
            log.warning("Skipped an event from %s: %s.", self.hello.node, harmless(problem))
        self._complained = True


class Collectors:
    """Lets in one collector for each name."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._connected: dict[str, _Connection] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def handle(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            compress=False, max_msg_size=frames.MOST_MESSAGE_BYTES, timeout=1
        )
        await socket.prepare(request)
        with suppress(OSError):  # a timeout too; `node_down` tells of a node that stays away
            first = await socket.receive(_HELLO_S)
            hello = frames.parse_frame(first.data) if first.type is WSMsgType.TEXT else None
            arrived = self._bus.clock()
            if not isinstance(hello, Hello):
                await _send(socket, Refused(reason=UNREADABLE))
            elif objection := await self._objection(hello):
                log.warning("Turned away %s. %s", harmless(hello.process), objection)
                await _send(socket, Refused(reason=objection))
            else:
                await self._serve(_Connection(self._bus, request, socket, hello), arrived)
        return socket

    async def _objection(self, hello: Hello) -> str | None:
        """If there is none, the name is free until the caller next waits."""
        while holder := self._connected.get(hello.node):
            if objection := await holder.objection_to(hello):
                return harmless(objection)
            self._release(holder)
        return self._bus.objection_to(hello.node)

    async def _serve(self, connection: _Connection, arrived: float) -> None:
        self._connected[connection.hello.node] = connection
        self._bus.attach(connection.hello.node, connection.ask)
        if self._sweep is None:
            self._release_the_silent()
        try:
            await connection.serve(self._bus.clock() - arrived)
        finally:
            self._release(connection)

    def _release_the_silent(self) -> None:
        """With one timer for all, which is much cheaper than one for each message."""
        since = self._bus.clock() - _SILENCE_S
        for each in list(self._connected.values()):
            if each.listening_since is not None and each.listening_since < since:
                self._release(each)
        later = asyncio.get_running_loop().call_later
        self._sweep = later(_SWEEP_S, self._release_the_silent) if self._connected else None

    def _release(self, connection: _Connection) -> None:
        connection.drop()
        node = connection.hello.node
        if self._connected.get(node) is connection:
            del self._connected[node]
            self._bus.detach(node)


async def _send(socket: web.WebSocketResponse, frame: Frame) -> None:
    await socket.send_str(frame.model_dump_json())
