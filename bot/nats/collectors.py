"""Tracks the collectors that are reachable through NATS, and sends requests to them."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nats.aio.client import Client
from nats.aio.msg import Msg

from bot.ingest.sink import EventSink
from bot.text.cards import strip_control_chars
from collectors.link import frames
from collectors.link.frames import Call, Hello, Pong, Refused, Result, parse_frame
from collectors.link.nats import wire
from collectors.link.nats.session import CONNECTION_ERRORS
from collectors.link.peer import BAD_HELLO_TEXT, Peer

log = logging.getLogger(__name__)

_SWEEP_S = 0.5  # how often to look for collectors that have stopped pinging
_MIN_SILENCE_S = 3.0  # however often a collector pings, it may be silent for this long
# Hellos beyond this many in progress are ignored. That is safe, since collectors repeat them.
_MAX_HELLO_TASKS = 16_384


class Collectors:
    """The collectors that are present during one of the bot's connections to NATS.

    A collector is present for as long as it keeps sending `Hello`. Each node name is given to one
    collector. `is_behind` returns whether the stream has messages that the bot has yet to read.
    """

    def __init__(self, bus: EventSink, client: Client, is_behind: Callable[[], bool]) -> None:
        self._bus, self._client, self._is_behind = bus, client, is_behind
        self._connection_id = uuid.uuid4().hex
        self._peers: dict[str, Peer] = {}  # by node
        self._expires_at: dict[str, float] = {}  # by node; each hello postpones the expiry
        self._latest_hello_task: dict[str, asyncio.Task[None]] = {}  # by node
        self._hello_tasks: set[asyncio.Task[None]] = set()
        self._has_stopped = False

    async def run(self) -> None:
        """Handle hellos and answers, and release silent collectors, until cancelled."""
        try:
            await self._client.subscribe(f"{wire.ANSWERS}.*.*", cb=self._on_answer)
            await self._client.subscribe(f"{wire.HELLO}.*", cb=self._on_hello)
            while True:
                await asyncio.sleep(_SWEEP_S)
                now = self._bus.clock()
                expired = [node for node, expiry in self._expires_at.items() if expiry < now]
                for node in expired:
                    self._release(node)
        finally:
            # Hellos keep arriving until the connection closes. They must be ignored, because
            # nothing would ever release a collector that was admitted after this point.
            self._has_stopped = True
            for task in self._hello_tasks:
                task.cancel()
            for node in list(self._peers):
                self._release(node)

    def refusal_reason(self, node: str) -> str | None:
        """Return why no collector on NATS may use this node name, or None if one may."""
        return None if node in self._peers else self._bus.refusal_reason(node)

    async def _on_hello(self, message: Msg) -> None:
        if self._has_stopped or len(self._hello_tasks) >= _MAX_HELLO_TASKS:
            return
        node = wire.node_of(message.subject)
        # Reply only into the sender's own inbox. NATS does not check reply subjects, so one node
        # could otherwise make the bot publish to another node's subjects.
        if message.reply.startswith(wire.subject(wire.INBOX, node, "")):
            answering = self._answer_hello(node, message, self._latest_hello_task.get(node))
            task = self._latest_hello_task[node] = asyncio.create_task(answering)
            self._hello_tasks.add(task)
            task.add_done_callback(partial(self._forget_hello_task, node))

    def _forget_hello_task(self, node: str, task: asyncio.Task[None]) -> None:
        self._hello_tasks.discard(task)
        if self._latest_hello_task.get(node) is task:
            del self._latest_hello_task[node]

    async def _answer_hello(
        self, node: str, message: Msg, earlier: asyncio.Task[None] | None
    ) -> None:
        """Admit or refuse a hello's sender. `earlier` is the task for the node's previous hello."""
        arrived, hello = self._bus.clock(), parse_frame(message.data)
        if earlier:  # handled in order, so the first of several collectors to claim a name gets it
            await earlier
        reply: Pong | Refused
        # `stream` becomes a token of a subject, so it must hold no dot or wildcard.
        if not isinstance(hello, Hello) or hello.node != node or not hello.stream.isalnum():
            reply = Refused(reason=BAD_HELLO_TEXT)
        elif refusal := await self._admit(hello):
            reply = Refused(reason=strip_control_chars(refusal))
            log.warning("Turned away %s. %s", strip_control_chars(hello.process), reply.reason)
        else:
            now = self._bus.clock()
            # The delay is added to `sent`, or the collector would mistake it for clock skew.
            reply = Pong(sent=hello.sent + now - arrived, time=now, life=self._connection_id)
        with suppress(*CONNECTION_ERRORS):
            await self._client.publish(message.reply, reply.model_dump_json().encode())

    async def _admit(self, hello: Hello) -> str | None:
        """Register the collector or postpone its expiry. Returns the reason if it is refused."""
        node, holder = hello.node, self._peers.get(hello.node)
        if holder and holder.hello.stream != hello.stream:
            if refusal := await holder.refusal_reason(hello):
                return refusal
            self._release(node)
        if refusal := self.refusal_reason(node):
            return refusal
        if node not in self._peers:
            self._peers[node] = Peer(hello, partial(self._send, hello))
            self._bus.attach(node, self._peers[node].ask)
        now, ping_s = self._bus.clock(), min(hello.ping_s, frames.PING_S)
        self._expires_at[node] = now + max(_MIN_SILENCE_S, frames.MISSED_PINGS * ping_s)
        if self._is_behind():
            # The node's events are queued in the stream, so the node must not count as silent.
            self._bus.engine.note_alive(node, now)
        return None

    async def _send(self, hello: Hello, call: Call) -> None:
        """Publish a call to one collector. A failure raises an `OSError`, as `Peer` expects."""
        requests = wire.subject(wire.REQUESTS, hello.node, hello.stream)
        answers = wire.subject(wire.ANSWERS, hello.node, hello.stream)
        try:
            await self._client.publish(requests, call.model_dump_json().encode(), answers)
        except CONNECTION_ERRORS as error:
            raise ConnectionError from error

    async def _on_answer(self, message: Msg) -> None:
        node = wire.node_of(message.subject)
        peer = self._peers.get(node)
        if peer is None or message.subject.rpartition(".")[2] != peer.hello.stream:
            return
        if not message.data:  # NATS's "no responders" reply: the collector has disconnected
            self._release(node)
        elif isinstance(result := parse_frame(message.data), Result):
            peer.take(result)

    def _release(self, node: str) -> None:
        """Forget the node's collector, fail its pending calls and free its name."""
        if peer := self._peers.pop(node, None):
            del self._expires_at[node]
            peer.drop()
            self._bus.detach(node)
