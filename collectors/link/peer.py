"""The bot's side of a link to one collector, shared by the WebSocket and NATS."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

from collectors.link.frames import Call, Hello, Result
from collectors.requests import Answer, Request

BAD_HELLO_TEXT = "The bot cannot read this collector's messages. Install the same release on both."
_LIVENESS_TIMEOUT_S = 3.0
_RENAME_HINT = "give this one another collector.node"


class Peer:
    """The bot's handle on one connected collector: it sends calls and pairs them with results.

    `send` must raise `OSError` if the connection has broken.
    """

    def __init__(self, hello: Hello, send: Callable[[Call], Awaitable[None]]) -> None:
        self.hello, self._send = hello, send
        self._call_numbers = count()
        self._pending_calls: dict[int, asyncio.Future[Result | None]] = {}

    async def ask(self, request: Request) -> Answer:
        """Send a request and wait for its answer. The caller must apply its own timeout."""
        result = await self._call(request)
        if result is None or result.answer is None:
            return Answer(id=request.id, failure="the connection to its collector broke")
        return result.answer

    def take(self, result: Result) -> None:
        """Pass a received result to the call that is waiting for it, if there still is one."""
        call = self._pending_calls.get(result.number)
        if call and not call.done():
            call.set_result(result)

    def drop(self) -> None:
        """Fail every pending call, because the connection is being given up."""
        for call in self._pending_calls.values():
            if not call.done():
                call.set_result(None)

    async def refusal_reason(self, rival: Hello) -> str | None:
        """Return why the sender of `rival` may not take this peer's node name, or None if it may.

        A collector that was killed or lost power can still look connected. So this peer keeps the
        name only if it answers a call. A hello with the same stream is this peer reconnecting.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_LIVENESS_TIMEOUT_S):
                if rival.stream != self.hello.stream and await self._call(None):
                    return (
                        f"The name {rival.node} is taken by another collector, "
                        f"{self.hello.process}. Stop that one, or {_RENAME_HINT}."
                    )
        return None

    async def _call(self, request: Request | None) -> Result | None:
        """Send a call and wait for its result. Returns None if the connection breaks."""
        fields = None if request is None else request.model_dump(mode="json")
        call = Call(number=next(self._call_numbers), request=fields)
        self._pending_calls[call.number] = asyncio.get_running_loop().create_future()
        try:
            await self._send(call)
            return await self._pending_calls[call.number]
        except OSError:
            return None
        finally:
            del self._pending_calls[call.number]


def name_conflict(node: str, *, attached: bool, source: str | None) -> str | None:
    """Return why a collector may not use a node name that is free on its own link, or None.

    `attached` is whether the bot has a collector of that name by some other route. `source` is
    where the node's events come from, if the bot knows the node.
    """
    if attached:
        return (
            f"The name {node} is taken by the bot's own collector, or by one on its other link. "
            f"Stop that one (for its own, set collector.enabled = false), or {_RENAME_HINT}."
        )
    if source == "ssh":
        return (
            f"The name {node} is taken by a host that the bot reads through ssh. "
            f"Take it out of the bot's ssh.hosts, or {_RENAME_HINT}."
        )
    return None
