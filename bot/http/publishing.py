"""`POST /v1/events`: events from operators' own scripts."""

import asyncio
import io
from collections.abc import AsyncIterator

from aiohttp import web

from bot.bus import Bus
from bot.http.errors import RequestError
from bot.state import admission, limits
from collectors.events import (
    BadEventError,
    ErrorEvent,
    Event,
    RunEndedEvent,
    RunEvent,
    parse_event,
)
from collectors.host.masking import mask
from collectors.link.frames import MOST_BYTES
from collectors.settings import decode_saved_text
from collectors.units import MIB

MOST_BYTES_IN_FLIGHT = 256 * MIB
_LINES_PER_TURN = 200
_UNAPPLIED = "None of this request was applied."


class Publishers:
    """All who publish through one listener. They share a token, and so they share its limits."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._pace = bus, admission.Pace()
        self._held_bytes = 0

    async def handle(self, request: web.Request) -> web.Response:
        if self._pace.wait_s(self._bus.clock()):
            raise _too_much(f"Over {admission.MESSAGES_PER_S:,} requests a second have come")
        self._pace.spend()
        received = bytearray()
        try:
            await self._read(request, received)
            return await _take(self._bus, decode_saved_text(bytes(received)).encode())
        finally:
            self._held_bytes -= len(received)

    async def _read(self, request: web.Request, body: bytearray) -> None:
        too_large = RequestError(
            413, f"The body is over {MOST_BYTES // MIB} MiB. Send it in parts. {_UNAPPLIED}"
        )
        if (request.content_length or 0) > MOST_BYTES:
            raise too_large
        async for chunk in request.content.iter_any():
            body += chunk
            self._held_bytes += len(chunk)
            if len(body) > MOST_BYTES:
                raise too_large
            if self._held_bytes > MOST_BYTES_IN_FLIGHT:
                raise _too_much("Too many large requests are under way")


async def _take(bus: Bus, body: bytes) -> web.Response:
    counts, newcomers = {"accepted": 0, "ignored": 0}, admission.Newcomers(bus.engine.cluster)
    # Each line is parsed again to publish it, as parsed events are many times the body's size.
    async for number, line in _lines(body):
        try:
            limits.check(line.encode())
            event = parse_event(line)
        except BadEventError as bad:
            # The parser saw this line alone, and so calls it line 1.
            raise _refusal(400, number, str(bad).replace(" line 1 ", " ")) from None
        if event:
            _check(bus, number, event)
            if problem := newcomers.excess(event):
                raise _refusal(409, number, problem)
        counts["accepted" if event else "ignored"] += 1
    await asyncio.shield(_publish(bus, body))  # all of it, even if the sender hangs up
    return web.json_response(counts)


async def _lines(body: bytes) -> AsyncIterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(body), "utf-8"), start=1):
        if number % _LINES_PER_TURN == 0:
            await asyncio.sleep(0)
        if text := line.lstrip("\ufeff").strip():  # files joined end to end keep their BOMs
            yield number, text


def _check(bus: Bus, number: int, event: Event) -> None:
    if problem := admission.too_far_ahead(event, bus.clock()):
        raise _refusal(400, number, problem)
    if bus.has_collector(event.node):
        problem = f"field `node`: {event.node} has a collector; publish under another name"
        raise _refusal(409, number, problem)


def _refusal(status: int, number: int, problem: str) -> RequestError:
    return RequestError(status, f"line {number}: {problem}. {_UNAPPLIED}")


def _too_much(problem: str) -> RequestError:
    return RequestError(429, f"{problem}. Try again in a second. {_UNAPPLIED}")


async def _publish(bus: Bus, body: bytes) -> None:
    async for _, line in _lines(body):
        if event := parse_event(line):
            await bus.publish(_masked(event))


def _masked(event: Event) -> Event:
    """A collector would have done this on the node."""
    if isinstance(event, RunEvent) and event.command:
        return event.model_copy(update={"command": _safe(event.command)})
    if isinstance(event, ErrorEvent | RunEndedEvent) and event.error:
        error = event.error.model_copy(update={"text": _safe(event.error.text)})
        return event.model_copy(update={"error": error})
    return event


def _safe(text: str) -> str:
    # The first cut bounds the work, and lies far enough out to leave a secret recognisable.
    most = limits.MOST_TEXT_CHARACTERS
    return mask(text[: 2 * most])[:most]
