"""What the bot's end of any link to another machine does."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

from collectors.link.frames import Call, Hello, Result
from collectors.requests import Answer, Request

UNREADABLE = "The bot cannot read this collector. Install the same release on both."
_ALIVE_S = 3.0
_RENAME = "give this one another collector.node"


class Peer:
    """One collector, as the bot sees it. `send` raises `OSError` if its connection has broken."""

    def __init__(self, hello: Hello, send: Callable[[Call], Awaitable[None]]) -> None:
        self.hello, self._send = hello, send
        self._numbers = count()
        self._calls: dict[int, asyncio.Future[Result | None]] = {}

    async def ask(self, request: Request) -> Answer:
        result = await self._call(request)
        if result is None or result.answer is None:
            return Answer(id=request.id, failure="the connection to its collector broke")
        return result.answer

    def take(self, result: Result) -> None:
        call = self._calls.get(result.number)
        if call and not call.done():
            call.set_result(result)

    def drop(self) -> None:
        for call in self._calls.values():
            if not call.done():
                call.set_result(None)

    async def objection_to(self, rival: Hello) -> str | None:
        """A collector that was killed, or lost its power, may seem to hold its name still."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_ALIVE_S):
                if rival.stream != self.hello.stream and await self._call(None):
                    return (
                        f"The name {rival.node} is taken by another collector, "
                        f"{self.hello.process}. Stop that one, or {_RENAME}."
                    )
        return None

    async def _call(self, request: Request | None) -> Result | None:
        call = Call(number=next(self._numbers), request=request and request.model_dump(mode="json"))
        self._calls[call.number] = asyncio.get_running_loop().create_future()
        try:
            await self._send(call)
            return await self._calls[call.number]
        except OSError:
            return None
        finally:
            del self._calls[call.number]


def bots_objection(node: str, *, attached: bool, source: str | None) -> str | None:
    """To a name that no collector on this link holds."""
    if attached:
        return (
            f"The name {node} is taken by the bot's own collector, or by one on its other link. "
            f"Stop that one (for its own, set collector.enabled = false), or {_RENAME}."
        )
    if source == "ssh":
        return (
            f"The name {node} is taken by a host that the bot reads through ssh. "
            f"Take it out of the bot's ssh.hosts, or {_RENAME}."
        )
    return None
