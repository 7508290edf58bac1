"""`POST /v1/events`, through which publishers (operators' own scripts) send events.

The body is JSON Lines. A request is applied either whole or not at all.
"""

import asyncio
import io
from collections.abc import AsyncIterator

from aiohttp import web

from bot.http.errors import RequestError
from bot.ingest import admission, limits
from bot.ingest.light_events import light_event
from bot.ingest.sink import EventSink
from collectors.common.settings import decode_saved_text
from collectors.common.units import MIB
from collectors.events import BadEventError, Event, parse_event
from collectors.link.frames import MAX_BYTES

MAX_BYTES_IN_FLIGHT = 256 * MIB  # the total size of the bodies that one listener holds at once
# The publishers' shared rate grows with the cluster, so that each node can send a few requests at
# every poll.
_NODES_PER_ALLOWANCE = 2500
# The events of a larger body are parsed again instead of kept, as they take many times its memory.
_MAX_KEPT_BYTES = 32 * 1024
_LINES_PER_YIELD = 200  # how many lines are handled before yielding to the event loop
_NOTHING_APPLIED = "None of this request was applied."


class Publishers:
    """The endpoint for publishers on one listener.

    The publishers share one token and cannot be told apart, so they also share the limits.
    """

    def __init__(self, bus: EventSink) -> None:
        self._bus, self._rate_limiter = bus, admission.RateLimiter()
        self._bytes_in_flight = 0

    async def handle(self, request: web.Request) -> web.Response:
        """Publish the events in the request's body, or raise `RequestError`."""
        allowances = 1 + len(self._bus.engine.cluster.nodes) // _NODES_PER_ALLOWANCE
        if self._rate_limiter.wait_s(self._bus.clock()):
            limit = admission.MESSAGES_PER_S * allowances
            raise _overloaded(f"Over {limit:,} requests a second are arriving")
        self._rate_limiter.spend(allowances=allowances)
        received = bytearray()
        try:
            await self._read_body(request, received)
            return await _validate_and_publish(
                self._bus, decode_saved_text(bytes(received)).encode()
            )
        finally:
            self._bytes_in_flight -= len(received)

    async def _read_body(self, request: web.Request, body: bytearray) -> None:
        """Read the body into `body`, counting it as in flight. The caller subtracts it again."""
        too_large = RequestError(
            413, f"The body is over {MAX_BYTES // MIB} MiB. Send it in parts. {_NOTHING_APPLIED}"
        )
        if (request.content_length or 0) > MAX_BYTES:
            raise too_large
        async for chunk in request.content.iter_any():
            body += chunk
            self._bytes_in_flight += len(chunk)
            if len(body) > MAX_BYTES:
                raise too_large
            if self._bytes_in_flight > MAX_BYTES_IN_FLIGHT:
                raise _overloaded("Too many large requests are under way")


async def _validate_and_publish(bus: EventSink, body: bytes) -> web.Response:
    """Validate every line, and only then publish them all. Unknown event types are ignored."""
    counts = {"accepted": 0, "ignored": 0}
    capacity = admission.CapacityCheck(bus.engine.cluster)
    kept: list[Event] | None = [] if len(body) <= _MAX_KEPT_BYTES else None
    async for number, line in _lines(body):
        try:
            if (event := light_event(data := line.encode())) is None:
                limits.check(data)
                event = parse_event(line)
        except BadEventError as bad:
            # The parser is given one line at a time, so its own "line 1" would mislead.
            raise _line_error(400, number, str(bad).replace(" line 1 ", " ")) from None
        if event:
            _check(bus, number, event)
            if problem := capacity.try_add(event):
                raise _line_error(409, number, problem)
            if kept is not None:
                kept.append(event)
        counts["accepted" if event else "ignored"] += 1
    # Every event is published, even if the sender disconnects.
    await asyncio.shield(_publish(bus, body, kept))
    return web.json_response(counts)


async def _lines(body: bytes) -> AsyncIterator[tuple[int, str]]:
    """Yield each line that is not blank, with its line number."""
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(body), "utf-8"), start=1):
        if number % _LINES_PER_YIELD == 0:
            await asyncio.sleep(0)
        # If several files were concatenated, any line may start with a byte order mark.
        if text := line.lstrip("\ufeff").strip():
            yield number, text


def _check(bus: EventSink, number: int, event: Event) -> None:
    """Raise `RequestError` if the event is dated too far ahead, or is for a collector's node."""
    if problem := admission.too_far_ahead(event, bus.clock()):
        raise _line_error(400, number, problem)
    if bus.has_collector(event.node):
        problem = f"field `node`: {event.node} has a collector; publish under another name"
        raise _line_error(409, number, problem)
    if problem := admission.published_queue_error(event, bus.has_collector):
        raise _line_error(409, number, problem)


def _line_error(status: int, number: int, problem: str) -> RequestError:
    return RequestError(status, f"line {number}: {problem}. {_NOTHING_APPLIED}")


def _overloaded(problem: str) -> RequestError:
    return RequestError(429, f"{problem}. Try again in a second. {_NOTHING_APPLIED}")


async def _publish(bus: EventSink, body: bytes, kept: list[Event] | None) -> None:
    if kept is not None:
        for each in kept:
            await bus.publish(each)
        return
    async for _, line in _lines(body):
        if event := light_event(line.encode()) or parse_event(line):
            await bus.publish(event)
