"""The bot's end of the collectors' WebSockets."""

import asyncio
import logging
from contextlib import suppress
from itertools import count

from aiohttp import WSMsgType, web

from bot.bus import Bus
from bot.cards import harmless
from collectors.events import BadEventError, parse_event
from collectors.link import frames
from collectors.link.frames import Call, Frame, Hello, Ping, Pong, Refused, Result
from collectors.requests import Answer, Request

log = logging.getLogger(__name__)

_HELLO_S = 10.0
_ALIVE_S = 3.0
# Longer than the collector waits, so that it is the one to hang up and call again.
_SILENCE_S = (frames.MISSED_PINGS + 1) * frames.PING_S


class _Connection:
    def __init__(
        self, bus: Bus, request: web.Request, socket: web.WebSocketResponse, hello: Hello
    ) -> None:
        self.hello = hello
        self._bus, self._request, self._socket = bus, request, socket
        self._numbers = count()
        self._calls: dict[int, asyncio.Future[Result | None]] = {}
        self._latest_seq = -1
        self._complained = self._dropped = False

    async def serve(self, waited_s: float) -> None:
        await self._pong(self.hello.sent + waited_s)  # or the wait would pass for clock skew
        while not self._dropped:
            message = await self._socket.receive(_SILENCE_S)
            if message.type is WSMsgType.BINARY:
                await self._take_events(message.data)
            elif message.type is WSMsgType.TEXT:
                await self._take_frame(frames.parse_frame(message.data))
            else:
                return

    def drop(self) -> None:
        """At once: a dead peer would never answer a polite goodbye."""
        self._dropped = True
        for call in self._calls.values():
            if not call.done():
                call.set_result(None)
        if transport := self._request.transport:
            transport.abort()

    async def ask(self, request: Request) -> Answer:
        result = await self._call(request)
        if result is None or result.answer is None:
            return Answer(id=request.id, failure="the connection to its collector broke")
        return result.answer

    async def is_alive(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ALIVE_S):
                return await self._call(None) is not None
        return False

    async def _call(self, request: Request | None) -> Result | None:
        call = Call(number=next(self._numbers), request=request and request.model_dump(mode="json"))
        self._calls[call.number] = asyncio.get_running_loop().create_future()
        try:
            await _send(self._socket, call)
            return await self._calls[call.number]
        except OSError:
            return None
        finally:
            del self._calls[call.number]

    async def _take_frame(self, frame: Frame | None) -> None:
        if isinstance(frame, Ping):
            await self._pong(frame.sent)
        elif isinstance(frame, Result):
            call = self._calls.get(frame.number)
            if call and not call.done():
                call.set_result(frame)

    async def _take_events(self, lines: bytes) -> None:
        for line in lines.splitlines():
            try:
                event = parse_event(line)
            except BadEventError as bad:
                self._complain(str(bad))
                continue
            if event is None or self._dropped:
                continue
            if event.node != self.hello.node:
                self._complain(f"it is about another node, {event.node}")
                continue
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
                reason = "The bot cannot read this collector. Install the same release on both."
                await _send(socket, Refused(reason=reason))
            elif objection := await self._objection(hello):
                log.warning("Turned away %s. %s", harmless(hello.process), objection)
                await _send(socket, Refused(reason=objection))
            else:
                await self._serve(_Connection(self._bus, request, socket, hello), arrived)
        return socket

    async def _objection(self, hello: Hello) -> str | None:
        """If there is none, the name is free until the caller next waits."""
        taken = f"The name {hello.node} is taken by"
        rename = "give this one another collector.node"
        # A collector that was killed, or lost its power, may have left its socket open.
        while holder := self._connected.get(hello.node):
            if holder.hello.stream != hello.stream and await holder.is_alive():
                process = harmless(holder.hello.process)
                return f"{taken} another collector, {process}. Stop that one, or {rename}."
            self._release(holder)
        if hello.node in self._bus.collectors:
            return (
                f"{taken} the bot's own collector. "
                f"Set collector.enabled = false for the bot, or {rename}."
            )
        node = self._bus.engine.cluster.nodes.get(hello.node)
        if node and node.source == "ssh":
            return (
                f"{taken} a host that the bot reads through ssh. "
                f"Take it out of the bot's ssh.hosts, or {rename}."
            )
        return None

    async def _serve(self, connection: _Connection, arrived: float) -> None:
        self._connected[connection.hello.node] = connection
        self._bus.attach(connection.hello.node, connection.ask)
        try:
            await connection.serve(self._bus.clock() - arrived)
        finally:
            self._release(connection)

    def _release(self, connection: _Connection) -> None:
        connection.drop()
        node = connection.hello.node
        if self._connected.get(node) is connection:
            del self._connected[node]
            self._bus.detach(node)


async def _send(socket: web.WebSocketResponse, frame: Frame) -> None:
    await socket.send_str(frame.model_dump_json())
