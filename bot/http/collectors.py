"""The bot's end of the collectors' WebSockets."""

import asyncio
import logging
import resource
from contextlib import suppress
from functools import partial

from aiohttp import WSMsgType, web

from bot.event_loop import as_collector_socket
from bot.ingest.admission import RateLimiter, accepted_events
from bot.ingest.sink import EventSink
from bot.text.cards import strip_control_chars
from collectors.link import frames
from collectors.link.frames import Frame, Hello, Ping, Pong, Refused, Result
from collectors.link.peer import BAD_HELLO_TEXT, Peer

log = logging.getLogger(__name__)

_HELLO_TIMEOUT_S = 10.0
# The bot drops a connection that has been silent for this long. This is longer than the
# collector's own timeout, so the collector is normally the first to disconnect and reconnect.
_SILENCE_S = (frames.MISSED_PINGS + 1) * frames.PING_S
_SWEEP_S = 5.0  # how often to look for connections that are silent, or need a keep-alive
_KEEP_ALIVE_AFTER_PINGS = frames.MISSED_PINGS / 2  # half of the collector's timeout
_SPARE_FILES = 100  # for the databases, Slack and HTTP requests


class _Connection(Peer):
    """One accepted collector's WebSocket. It feeds the collector's events to the bus."""

    def __init__(
        self, bus: EventSink, request: web.Request, socket: web.WebSocketResponse, hello: Hello
    ) -> None:
        super().__init__(hello, partial(_send, socket))
        self._bus, self._request, self._socket = bus, request, socket
        self._latest_seq, self._rate_limiter = -1, RateLimiter()
        self._has_logged_skip = self._dropped = False
        # When the wait for the next message began. It is None while the bot is busy with a message
        # or is throttling the collector, since that time is not the collector's silence.
        self.listening_since: float | None = None
        self._answered_at = bus.clock()  # the time of the latest pong or keep-alive
        self._keep_alive_task: asyncio.Task[None] | None = None

    async def serve(self, waited_s: float) -> None:
        """Accept the hello, then handle messages until the connection closes or is dropped.

        `waited_s` is how long the bot has held the hello.
        """
        # Without `waited_s`, the collector would mistake the delay for clock skew.
        await self._pong(self.hello.sent + waited_s)
        while not self._dropped:
            self.listening_since = self._bus.clock()
            message = await self._socket.receive()
            self.listening_since = None
            if message.type is WSMsgType.BINARY:
                await self._handle_events(message.data)
            elif message.type is WSMsgType.TEXT:
                await self._handle_frame(frames.parse_frame(message.data))
            else:
                return
            # A collector over the rate limit is read more slowly, so none of its events is lost.
            self._rate_limiter.spend(len(message.data))
            del message  # or each connection would hold its latest message while it waits
            if wait_s := self._rate_limiter.wait_s(self._bus.clock()):
                await asyncio.sleep(wait_s)

    def drop(self) -> None:
        """Abort the connection. A dead collector would never complete a closing handshake."""
        self._dropped = True
        super().drop()
        if transport := self._request.transport:
            transport.abort()

    def keep_alive(self, now: float) -> None:
        """Show the collector that the bot is alive, if none of its pings has been read lately.

        A ping waits behind the collector's events. If collectors gave up on a bot that is behind,
        they would reconnect and send those events again, and the bot would never catch up.
        """
        is_due = now - self._answered_at > _KEEP_ALIVE_AFTER_PINGS * self.hello.ping_s
        if is_due and (self._keep_alive_task is None or self._keep_alive_task.done()):
            self._answered_at = now
            self._keep_alive_task = asyncio.create_task(self._send_keep_alive())

    async def _send_keep_alive(self) -> None:
        # The WebSocket's own pong frame restarts a collector's timeout, and needs no reply.
        with suppress(OSError):
            await self._socket.pong()

    async def _handle_frame(self, frame: Frame | None) -> None:
        if isinstance(frame, Ping):
            await self._pong(frame.sent)
        elif isinstance(frame, Result):
            self.take(frame)

    async def _handle_events(self, lines: bytes) -> None:
        cluster, now = self._bus.engine.cluster, self._bus.clock()
        for event in accepted_events(
            cluster, self.hello.node, lines, now, self._log_skipped, light=True
        ):
            if self._dropped:
                break
            if event.seq is not None:
                self._latest_seq = event.seq
            await self._bus.publish(event)
        await asyncio.sleep(0)  # yield, so that one node's backlog does not starve other nodes

    async def _pong(self, sent: float) -> None:
        """Send a `Pong`, which acknowledges the events that the engine has applied.

        Events that are only queued are not acknowledged, because a stopping bot could lose them.
        """
        node = self._bus.engine.cluster.nodes.get(self.hello.node)
        if node is None:  # it is in `runs.ignore_nodes`, so its events will never be applied
            applied = self._latest_seq
        else:
            applied = node.seq if node.stream == self.hello.stream else -1
        now = self._answered_at = self._bus.clock()
        await _send(self._socket, Pong(sent=sent, time=now, applied=applied))

    def _log_skipped(self, problem: str) -> None:
        """Log why an event was skipped, at most once per connection."""
        if not self._has_logged_skip:
            log.warning(
                "Skipped an event from %s: %s.", self.hello.node, strip_control_chars(problem)
            )
        self._has_logged_skip = True


class Collectors:
    """The WebSocket endpoint for collectors. It accepts one collector per node name."""

    def __init__(self, bus: EventSink) -> None:
        self._bus = bus
        self._connected: dict[str, _Connection] = {}  # by node
        self._sweep_timer: asyncio.TimerHandle | None = None
        self._has_logged_file_limit = False

    async def handle(self, request: web.Request) -> web.WebSocketResponse:
        """Read a collector's `Hello`, then either refuse the collector or serve it."""
        socket = web.WebSocketResponse(
            compress=False, max_msg_size=frames.MAX_MESSAGE_BYTES, timeout=1
        )
        await socket.prepare(request)
        # OSError includes timeouts. The `node_down` rule reports a node that does not reconnect.
        with suppress(OSError):
            first = await socket.receive(_HELLO_TIMEOUT_S)
            hello = frames.parse_frame(first.data) if first.type is WSMsgType.TEXT else None
            arrived = self._bus.clock()
            if not isinstance(hello, Hello):
                await _send(socket, Refused(reason=BAD_HELLO_TEXT))
            elif refusal := await self._refusal_reason(hello):
                log.warning("Turned away %s. %s", strip_control_chars(hello.process), refusal)
                await _send(socket, Refused(reason=refusal))
            else:
                plain = request.get_extra_info("socket")
                with as_collector_socket(plain.fileno() if plain else -1):
                    await self._serve(_Connection(self._bus, request, socket, hello), arrived)
        return socket

    async def _refusal_reason(self, hello: Hello) -> str | None:
        """Return why this collector may not have its node name, or None if it may.

        A dead holder of the name is released. After None, the caller must claim the name before
        it next yields to the event loop, or another collector could take the name.
        """
        while holder := self._connected.get(hello.node):
            if refusal := await holder.refusal_reason(hello):
                return strip_control_chars(refusal)
            self._release(holder)
        return self._bus.refusal_reason(hello.node)

    async def _serve(self, connection: _Connection, arrived: float) -> None:
        self._connected[connection.hello.node] = connection
        self._bus.attach(connection.hello.node, connection.ask)
        self._check_file_limit()
        if self._sweep_timer is None:
            self._sweep()
        try:
            await connection.serve(self._bus.clock() - arrived)
        finally:
            self._release(connection)

    def _check_file_limit(self) -> None:
        """Warn once if the collectors' sockets have nearly used up the limit on open files."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < limit < len(self._connected) + _SPARE_FILES and not self._has_logged_file_limit:
            self._has_logged_file_limit = True
            log.warning(
                "The bot may open only %s files, and each collector takes one, so few more can "
                "connect. Raise its hard limit (LimitNOFILE, or `ulimit -Hn`), or use NATS.",
                f"{limit:,}",
            )

    def _sweep(self) -> None:
        """Release the silent connections and keep the others alive. Repeats while any remains.

        One timer for all connections is much cheaper than a timeout on each message.
        """
        now = self._bus.clock()
        cutoff = now - _SILENCE_S
        for connection in list(self._connected.values()):
            if connection.listening_since is not None and connection.listening_since < cutoff:
                self._release(connection)
            else:
                connection.keep_alive(now)
        self._sweep_timer = None
        if self._connected:
            loop = asyncio.get_running_loop()
            self._sweep_timer = loop.call_later(_SWEEP_S, self._sweep)

    def _release(self, connection: _Connection) -> None:
        """Drop the connection, and free its node name unless a newer connection has the name."""
        connection.drop()
        node = connection.hello.node
        if self._connected.get(node) is connection:
            del self._connected[node]
            self._bus.detach(node)


async def _send(socket: web.WebSocketResponse, frame: Frame) -> None:
    await socket.send_str(frame.model_dump_json())
