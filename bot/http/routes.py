"""The routes."""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, ValidationError

from bot.bus import Bus
from bot.cards import Reply
from bot.commands import listings
from bot.commands.base import Caller, CommandError
from bot.commands.naming import find_run
from bot.commands.router import Commands
from bot.engine import Engine
from bot.http.collectors import Collectors
from bot.http.errors import RequestError, error
from bot.http.publishing import Publishers
from collectors.link import frames

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class Door:
    """Who comes in through one listener. The private socket needs no tokens."""

    caller: Caller
    admin_token: str | None = None
    token: str | None = None  # for publishing


class _Typed(BaseModel):
    command: Literal["gpus", "cancel"]
    text: str = ""


class _Pressed(BaseModel):
    action: str
    value: str


def guarded(handler: Handler, token: str | None, setting: str) -> Handler:
    async def check(request: web.Request) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        presented = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        if token is not None and not hmac.compare_digest(presented, token.encode()):
            return error(401, f"Send the bot's {setting} as `Authorization: Bearer`.")
        try:
            return await handler(request)
        except RequestError as refused:
            return error(refused.status, str(refused))
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            return error(400, f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}")

    return check


def make_app(bus: Bus, commands: Commands, door: Door) -> web.Application:
    def listing(make: Callable[[Engine], list[listings.Json]]) -> Handler:
        async def handle(_: web.Request) -> web.Response:
            return web.json_response(make(bus.engine))

        return handle

    async def one_run(request: web.Request) -> web.Response:
        try:
            run = find_run(bus.engine.cluster, request.match_info["name"])
        except CommandError as unknown:
            return error(404, str(unknown))
        return web.json_response(listings.describe_run(bus.engine, run))

    async def typed(request: web.Request) -> web.Response:
        body = _Typed.model_validate_json(await request.read())
        return _reply(await commands.run(body.command, body.text, door.caller))

    async def pressed(request: web.Request) -> web.Response:
        body = _Pressed.model_validate_json(await request.read())
        return _reply(await commands.press(body.action, body.value, door.caller))

    async def outcome(request: web.Request) -> web.Response:
        return _reply(await commands.outcome(request.match_info["id"]))

    for_admins: list[tuple[str, str, Handler]] = [
        ("GET", "/v1/gpus", listing(listings.list_gpus)),
        ("GET", "/v1/runs", listing(listings.list_runs)),
        ("GET", "/v1/runs/{name}", one_run),
        ("GET", "/v1/alerts", listing(listings.list_alerts)),
        ("POST", "/v1/commands", typed),
        ("POST", "/v1/buttons", pressed),
        ("GET", "/v1/cancels/{id}", outcome),
    ]
    app = web.Application()
    for method, path, handler in for_admins:
        app.router.add_route(method, path, guarded(handler, door.admin_token, "server.admin_token"))
    publish = Publishers(bus).handle
    app.router.add_post("/v1/events", guarded(publish, door.token, "server.token"))
    if door.token is not None:  # a collector always needs one
        app.router.add_get(frames.PATH, guarded(Collectors(bus).handle, door.token, "server.token"))
    return app


def _reply(reply: Reply) -> web.Response:
    return web.json_response(asdict(reply))
