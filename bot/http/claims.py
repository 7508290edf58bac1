"""The routes that make and release claims for a named Unix account."""

import re
from dataclasses import asdict

from aiohttp import web
from pydantic import BaseModel, Field

from bot.commands import claims, json_views
from bot.commands.base import Caller, CommandContext, CommandError
from bot.http.errors import RequestError
from bot.text.cards import Reply


class _Body(BaseModel):
    """The body of both routes."""

    text: str = Field("", max_length=1000)  # what follows `claim` or `release` in the chat
    user: str
    node: str = ""  # the machine that the user is on
    force: bool = False  # release as an admin

    @property
    def caller(self) -> Caller:
        if not re.fullmatch(r"\w[\w.@$-]{0,63}", self.user):
            raise RequestError(400, "user: must be the name of a Unix account, such as ana")
        # Not an admin by default, or a script whose claim has expired would release the next one.
        return Caller(self.user, frozenset({self.user}), admin=self.force)


class ClaimRoutes:
    """The handlers of `POST /v1/claims` and `POST /v1/claims/release`."""

    def __init__(self, context: CommandContext) -> None:
        self._context = context

    async def claim(self, request: web.Request) -> web.Response:
        body = _Body.model_validate_json(await request.read())
        try:
            card, node, made = claims.make_claim(
                self._context, body.text.split(), body.caller, body.node
            )
        except CommandError as refusal:
            raise RequestError(409, str(refusal)) from None
        described = json_views.describe_claim(node, made)
        return web.json_response(asdict(Reply(card)) | {"claim": described})

    async def release(self, request: web.Request) -> web.Response:
        body = _Body.model_validate_json(await request.read())
        try:
            card = claims.release(self._context, body.text.split(), body.caller, body.node)
        except CommandError as refusal:
            raise RequestError(409, str(refusal)) from None
        return web.json_response(asdict(Reply(card)))
