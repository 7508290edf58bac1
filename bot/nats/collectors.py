"""Which collectors can be reached through NATS, and asking them."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nats.aio.client import Client
from nats.aio.msg import Msg

from bot.bus import Bus
from bot.cards import harmless
from collectors.link import frames
from collectors.link.frames import Call, Hello, Pong, Refused, Result, parse_frame
from collectors.link.nats import wire
from collectors.link.nats.session import BROKEN
from collectors.link.peer import UNREADABLE, Peer

log = logging.getLogger(__name__)

_SWEEP_S = 0.5
_LEAST_SILENCE_S = 3.0
_MOST_GREETINGS = 16_384  # a hello that gets no answer is sent again


class Collectors:
    """Lets in one collector for each name, for as long as one connection to NATS lasts."""

    def __init__(self, bus: Bus, client: Client, is_behind: Callable[[], bool]) -> None:
        self._bus, self._client, self._is_behind = bus, client, is_behind
        self._life = uuid.uuid4().hex
        self._peers: dict[str, Peer] = {}
        self._due_at: dict[str, float] = {}
        self._greeting: dict[str, asyncio.Task[None]] = {}  # each node's latest
        self._greetings: set[asyncio.Task[None]] = set()
        self._is_over = False

    async def run(self) -> None:
        try:
            await self._client.subscribe(f"{wire.ANSWERS}.*.*", cb=self._take_answer)
            await self._client.subscribe(f"{wire.HELLO}.*", cb=self._take_hello)
            while True:
                await asyncio.sleep(_SWEEP_S)
                now = self._bus.clock()
                for node in [node for node, due_at in self._due_at.items() if due_at < now]:
                    self._release(node)
        finally:
            # Hellos go on arriving until the connection is closed. Nobody would release them.
            self._is_over = True
            for task in self._greetings:
                task.cancel()
            for node in list(self._peers):
                self._release(node)

    def objection(self, node: str) -> str | None:
        """Why nobody on NATS may speak for this node."""
        return None if node in self._peers else self._bus.objection_to(node)

    async def _take_hello(self, message: Msg) -> None:
        if self._is_over or len(self._greetings) >= _MOST_GREETINGS:
            return
        node = wire.node_of(message.subject)
        # NATS does not check reply subjects, and the bot may write to every node's.
        if message.reply.startswith(wire.subject(wire.INBOX, node, "")):
            greeting = self._greet(node, message, self._greeting.get(node))
            task = self._greeting[node] = asyncio.create_task(greeting)
            self._greetings.add(task)
            task.add_done_callback(partial(self._forget_greeting, node))

    def _forget_greeting(self, node: str, task: asyncio.Task[None]) -> None:
        self._greetings.discard(task)
        if self._greeting.get(node) is task:
            del self._greeting[node]

    async def _greet(self, node: str, message: Msg, earlier: asyncio.Task[None] | None) -> None:
        arrived, hello = self._bus.clock(), parse_frame(message.data)
        if earlier:  # of several that claim a name at once, the first gets it
            await earlier
        reply: Pong | Refused
        if not isinstance(hello, Hello) or hello.node != node or not hello.stream.isalnum():
            reply = Refused(reason=UNREADABLE)
        elif objection := await self._admit(hello):
            reply = Refused(reason=harmless(objection))
            log.warning("Turned away %s. %s", harmless(hello.process), reply.reason)
        else:
            now = self._bus.clock()  # the wait must not pass for clock skew
            reply = Pong(sent=hello.sent + now - arrived, time=now, life=self._life)
        with suppress(*BROKEN):
            await self._client.publish(message.reply, reply.model_dump_json().encode())

    async def _admit(self, hello: Hello) -> str | None:
        """Returns the objection, if there is one."""
        node, holder = hello.node, self._peers.get(hello.node)
        if holder and holder.hello.stream != hello.stream:
            if objection := await holder.objection_to(hello):
                return objection
            self._release(node)
        if objection := self.objection(node):
            return objection
        if node not in self._peers:
            self._peers[node] = Peer(hello, partial(self._send, hello))
            self._bus.attach(node, self._peers[node].ask)
        now, ping_s = self._bus.clock(), min(hello.ping_s, frames.PING_S)
        self._due_at[node] = now + max(_LEAST_SILENCE_S, frames.MISSED_PINGS * ping_s)
        if self._is_behind() and (known := self._bus.engine.cluster.nodes.get(node)):
            known.heard_at = now  # its events are queued behind others', which is no silence
        return None

    async def _send(self, hello: Hello, call: Call) -> None:
        requests = wire.subject(wire.REQUESTS, hello.node, hello.stream)
        answers = wire.subject(wire.ANSWERS, hello.node, hello.stream)
        try:
            await self._client.publish(requests, call.model_dump_json().encode(), answers)
        except BROKEN as error:
            raise ConnectionError from error

    async def _take_answer(self, message: Msg) -> None:
        node = wire.node_of(message.subject)
        peer = self._peers.get(node)
        if peer is None or message.subject.rpartition(".")[2] != peer.hello.stream:
            return
        if not message.data:  # NATS's word that nobody listens
            self._release(node)
        elif isinstance(result := parse_frame(message.data), Result):
            peer.take(result)

    def _release(self, node: str) -> None:
        if peer := self._peers.pop(node, None):
            del self._due_at[node]
            peer.drop()
            self._bus.detach(node)
