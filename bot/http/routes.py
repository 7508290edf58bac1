"""The routes under `/v1`, and the token that each one requires."""

import hmac
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, ValidationError

from bot.commands import json_views
from bot.commands.base import Caller, CommandError
from bot.commands.lookup import find_run
from bot.commands.router import Commands
from bot.engine import Engine
from bot.http.claims import ClaimRoutes
from bot.http.collectors import Collectors
from bot.http.errors import RequestError, error
from bot.http.long_lists import json_array
from bot.http.past import PastRoutes
from bot.http.publishing import Publishers
from bot.ingest.sink import EventSink
from bot.text.cards import Reply
from collectors.link import frames

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class ListenerAuth:
    """The tokens that one listener requires, and the identity of those who send it commands.

    A token of None is not checked. The Unix socket has none, since its file mode restricts access.
    """

    caller: Caller  # who commands and button presses are attributed to
    admin_token: str | None = None  # for reading state and running commands
    token: str | None = None  # for publishers and collectors


class _CommandBody(BaseModel):
    """The body of `POST /v1/commands`: a chat command and its arguments."""

    command: Literal["gpus", "cancel"]
    text: str = ""


class _ButtonBody(BaseModel):
    """The body of `POST /v1/buttons`: a button from an earlier reply."""

    action: str
    value: str


def require_token(handler: Handler, token: str | None, setting: str) -> Handler:
    """Wrap a handler so that it requires `token` as a bearer token, unless `token` is None.

    `setting` is the token's name in the 401 message. The wrapper also turns the handler's
    `RequestError` or `ValidationError` into an error response.
    """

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
            field = ".".join(map(str, problem["loc"])) or "body"
            return error(400, f"{field}: {problem['msg']}")

    return check


def make_app(bus: EventSink, commands: Commands, door: ListenerAuth) -> web.Application:
    """Build the application for one listener, whose tokens and caller are in `door`."""
    past, claims = PastRoutes(commands.context), ClaimRoutes(commands.context)

    def listing(make: Callable[[Engine], Iterable[json_views.Json]]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            return await json_array(request, make(bus.engine))

        return handle

    async def show_run(request: web.Request) -> web.Response:
        try:
            run = find_run(bus.engine.cluster, request.match_info["name"])
        except CommandError as unknown:
            return await past.ended_run(request.match_info["name"], unknown)
        return web.json_response(json_views.describe_run(bus.engine, run))

    async def run_command(request: web.Request) -> web.Response:
        body = _CommandBody.model_validate_json(await request.read())
        return _reply(await commands.run(body.command, body.text, door.caller))

    async def press_button(request: web.Request) -> web.Response:
        body = _ButtonBody.model_validate_json(await request.read())
        return _reply(await commands.press(body.action, body.value, door.caller))

    async def outcome(request: web.Request) -> web.Response:
        or_overdue = "or_overdue" in request.query
        return _reply(await commands.outcome(request.match_info["id"], or_overdue=or_overdue))

    admin_routes: list[tuple[str, str, Handler]] = [
        ("GET", "/v1/gpus", listing(json_views.each_gpu)),
        ("GET", "/v1/runs", listing(json_views.each_run)),
        ("GET", "/v1/runs/{name}", show_run),
        ("GET", "/v1/alerts", listing(json_views.list_alerts)),
        ("GET", "/v1/claims", listing(json_views.list_claims)),
        ("POST", "/v1/claims", claims.claim),
        ("POST", "/v1/claims/release", claims.release),
        ("GET", "/v1/history", past.history),
        ("GET", "/v1/report", past.report),
        ("POST", "/v1/commands", run_command),
        ("POST", "/v1/buttons", press_button),
        ("GET", "/v1/cancels/{id}", outcome),
    ]
    app = web.Application()
    for method, path, handler in admin_routes:
        app.router.add_route(
            method, path, require_token(handler, door.admin_token, "server.admin_token")
        )
    publish = Publishers(bus).handle
    app.router.add_post("/v1/events", require_token(publish, door.token, "server.token"))
    if door.token is not None:  # a collector must present a token, so it cannot use the Unix socket
        app.router.add_get(
            frames.PATH, require_token(Collectors(bus).handle, door.token, "server.token")
        )
    return app


def _reply(reply: Reply) -> web.Response:
    return web.json_response(asdict(reply))
