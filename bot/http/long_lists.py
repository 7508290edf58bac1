"""Sends a long JSON array in pieces, so that it neither blocks the event loop nor fills memory."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from aiohttp import web

_ITEMS_AT_ONCE = 500


async def json_array(request: web.Request, items: Iterable[object]) -> web.StreamResponse:
    """Respond with the items, each of which is taken from `items` shortly before it is sent."""
    rest = iter(items)
    piece = list(islice(rest, _ITEMS_AT_ONCE))
    if len(piece) < _ITEMS_AT_ONCE:
        return web.json_response(piece)
    response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})
    with suppress(ConnectionError):  # the client has gone
        await response.prepare(request)
        opening = "["
        while piece:
            await response.write(f"{opening}{json.dumps(piece)[1:-1]}".encode())
            await asyncio.sleep(0)
            opening, piece = ", ", list(islice(rest, _ITEMS_AT_ONCE))
        await response.write(b"]")
    return response
