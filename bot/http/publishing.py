"""`POST /v1/events`: events from operators' own scripts."""

import asyncio
import io
from collections.abc import AsyncIterator

from aiohttp import web

from bot.bus import Bus
from bot.http.errors import RequestError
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
from collectors.units import DAY

_LINES_PER_TURN = 200
_MOST_TEXT = 8192
_UNAPPLIED = "None of this request was applied."


async def post_events(bus: Bus, request: web.Request) -> web.Response:
    body = decode_saved_text(await _read(request)).encode()
    counts = {"accepted": 0, "ignored": 0}
    # Each line is parsed twice, because parsed events are many times the size of the body.
    async for number, event in _events(body):
        if event:
            _check(bus, number, event)
        counts["accepted" if event else "ignored"] += 1
    await asyncio.shield(_publish(bus, body))  # all of it, even if the sender hangs up
    return web.json_response(counts)


async def _read(request: web.Request) -> bytes:
    too_large = RequestError(
        413, f"The body is over {MOST_BYTES // 2**20} MiB. Send it in parts. {_UNAPPLIED}"
    )
    if (request.content_length or 0) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.content.iter_any():
        body += chunk
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)


async def _events(body: bytes) -> AsyncIterator[tuple[int, Event | None]]:
    """With their line numbers. None stands for an event of an unknown type."""
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(body), "utf-8"), start=1):
        if number % _LINES_PER_TURN == 0:
            await asyncio.sleep(0)
        if text := line.lstrip("\ufeff").strip():  # files joined end to end keep their BOMs
            try:
                yield number, parse_event(text)
            except BadEventError as bad:
                # The parser saw this line alone, and so calls it line 1.
                raise _refusal(400, number, str(bad).replace(" line 1 ", " ")) from None


def _check(bus: Bus, number: int, event: Event) -> None:
    if event.time > bus.clock() + DAY:
        raise _refusal(400, number, "field `time`: over a day ahead; send Unix seconds")
    if bus.has_collector(event.node):
        problem = f"field `node`: {event.node} has a collector; publish under another name"
        raise _refusal(409, number, problem)


def _refusal(status: int, number: int, problem: str) -> RequestError:
    return RequestError(status, f"line {number}: {problem}. {_UNAPPLIED}")


async def _publish(bus: Bus, body: bytes) -> None:
    async for _, event in _events(body):
        if event:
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
    return mask(text[: 2 * _MOST_TEXT])[:_MOST_TEXT]
