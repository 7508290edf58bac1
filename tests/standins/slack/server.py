"""A strict Slack stand-in on 127.0.0.1, for black-box checks of a bot in another process.

Give the bot `api_url` (the SDK's `base_url`), `bot_token` and `app_token`, and no proxy variables.
Times are `time.time()` values. Patterns are regular expressions, searched with DOTALL. A wait that
runs out raises TimeoutError.

It follows Slack's documentation. Where that is silent it guesses: bursts of four posts, socket
addresses that work once within 30 s, files usable after 1 s, 12,000 characters of block text, and
that edits, and `<!here>` in a thread, notify nobody.
"""

import asyncio
import json
import re
import time
import uuid
from typing import Self

from aiohttp import WSMsgType, web

from tests.standins.slack.block_rules import (
    Json,
    RefusalError,
    flag,
    need,
)
from tests.standins.slack.records import Message, Reply, until
from tests.standins.slack.web_api import WebApi
from tests.standins.slack.workspace import APP, TEAM


class SlackStandIn(WebApi):
    """The stand-in server, used with `async with`. Public attributes may change at any time."""

    def __init__(self) -> None:
        super().__init__()
        self.api_url, self.bot_token, self.app_token = "", "xoxb-stand-in", "xapp-stand-in"
        self.calls: list[tuple[float, str, str]] = []  # (time, method, "ok" or the error)
        self.outage = False  # every HTTP request gets 503; open sockets stay up
        self.refuse_sockets = False  # only websocket handshakes get 503
        self.drop_next_post = (
            False  # store the next chat.postMessage, then hang up without answering
        )
        self.fail_next: dict[str, str] = {}  # {"chat.update": "internal_error"}, used once
        self.ticket_seconds = 30.0
        self.sockets: list[web.WebSocketResponse] = []
        self._replies: dict[str, Reply] = {}

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{kind:api|respond|upload|link}/{key}", self._serve)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self._root = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.api_url = f"{self._root}/api/"
        return self

    async def __aexit__(self, *_: object) -> None:
        self.outage = True
        await self.close_sockets()
        await self._runner.cleanup()

    # What a check does.

    async def connected(self, timeout: float = 15) -> None:
        await until(
            lambda: self.sockets, timeout, lambda: f"no socket; last calls {self.calls[-5:]}"
        )

    async def close_sockets(self) -> None:
        """Hang up without warning."""
        sockets, self.sockets = self.sockets, []
        await asyncio.gather(*(socket.close() for socket in sockets))

    async def refresh_socket(self, timeout: float = 15) -> None:
        """Ask the bot to move to a new socket, and wait until it has."""
        sockets, self.sockets = self.sockets, []
        for socket in sockets:
            await socket.send_json(
                {"type": "disconnect", "reason": "refresh_requested", "debug_info": {}}
            )
        try:
            await self.connected(timeout)
        finally:
            await asyncio.gather(*(socket.close() for socket in sockets))

    async def wait_for(
        self, pattern: str, timeout: float = 30, *, since: float = 0, **equal: object
    ) -> Message:
        """The first message with these attribute values and a match made at or after `since`."""

        def probe() -> Message | None:
            fitting = (
                m for m in self.messages if all(getattr(m, k) == v for k, v in equal.items())
            )
            return next((m for m in fitting if m.matches(pattern, since)), None)

        message = await until(
            probe,
            timeout,
            lambda: (
                f"no {pattern!r} with {equal} in "
                f"{[m.text for m in self.messages[-10:]]}; violations {self.violations}"
            ),
        )
        # A bot on this loop has yet to read its answer. Stopped now, it would repeat the call.
        for _ in range(20):
            await asyncio.sleep(0.001)
        return message

    async def command(
        self, command: str, text: str = "", user: str = "U1", channel: str = "C1"
    ) -> Reply:
        """Send `text` as given. An unlisted channel such as "D9" plays two people's DM."""
        payload = {
            "command": command,
            "text": text,
            "team_id": TEAM,
            "team_domain": "stand-in",
            "user_id": user,
            "user_name": self._name(user),
            "channel_id": channel,
            "channel_name": self._name(channel),
            "is_enterprise_install": "false",
        }
        return await self._send(
            "slash_commands", payload, Reply(f"{command} {text}".strip(), channel, user)
        )

    async def click(
        self, message: Message, pattern: str, user: str = "U1", revision: int = -1
    ) -> Reply:
        """Press the first matching button. An older `revision` plays a stale screen."""
        buttons = message.revisions[revision].buttons
        button = next((b for b in buttons if re.search(pattern, b.text)), None)
        if button is None or message.user not in (None, user):
            raise LookupError(
                f"{user} sees no button {pattern!r}; the message has {[b.text for b in buttons]}"
            )
        action = {
            "type": "button",
            "action_id": button.action_id,
            "block_id": button.block_id,
            "text": {"type": "plain_text", "text": button.text, "emoji": True},
        }
        action |= {"value": button.value} if button.value else {}
        return await self._act(message, action, f"click {button.text}", user, revision)

    async def choose(
        self,
        message: Message,
        pattern: str,
        user: str = "U1",
        revision: int = -1,
        *,
        beside: str = "",
    ) -> Reply:
        """Choose the first matching option, in a menu whose section's text matches `beside`."""
        options = message.revisions[revision].options
        fitting = (o for o in options if re.search(beside, o.beside, re.DOTALL))
        option = next((o for o in fitting if re.search(pattern, o.text)), None)
        if option is None or message.user not in (None, user):
            raise LookupError(
                f"{user} sees no option {pattern!r} beside {beside!r}; "
                f"the message has {[(o.beside, o.text) for o in options]}"
            )
        text = {"type": "plain_text", "text": option.text, "emoji": True}
        action = {
            "type": option.kind,
            "action_id": option.action_id,
            "block_id": option.block_id,
            "selected_option": {"text": text, "value": option.value},
        }
        return await self._act(message, action, f"choose {option.text}", user, revision)

    async def _act(
        self, message: Message, action: Json, label: str, user: str, revision: int
    ) -> Reply:
        payload: Json = {
            "type": "block_actions",
            "team": {"id": TEAM, "domain": "stand-in"},
            "enterprise": None,
            "user": {"id": user, "username": self._name(user), "team_id": TEAM},
            "actions": [action | {"action_ts": self._ts()}],
        }
        if message.visibility == "home":
            payload["container"] = {"type": "view", "view_id": f"V{user}"}
            payload["view"] = {
                "id": f"V{user}",
                "type": "home",
                **message.revisions[revision].content,
            }
        else:
            ephemeral = message.visibility == "ephemeral"
            payload["container"] = {
                "type": "message",
                "message_ts": message.ts,
                "channel_id": message.channel,
                "is_ephemeral": ephemeral,
            }
            payload["channel"] = {"id": message.channel, "name": self._name(message.channel)}
            payload |= {} if ephemeral else {"message": self._wire(message)}
        return await self._send(
            "interactive", payload, Reply(label, message.channel, user, message)
        )

    async def open_home(self, user: str = "U1", tab: str = "home") -> Reply:
        """Open a tab of the app. The bot hears of it only if the app subscribes to the event."""
        reply = Reply("app_home_opened", "", user)
        if "app_home_opened" not in self.events:
            return reply
        event = {
            "type": "app_home_opened",
            "user": user,
            "channel": f"D{user}",
            "tab": tab,
            "event_ts": self._ts(),
        }
        payload = {
            "type": "event_callback",
            "team_id": TEAM,
            "event_id": f"Ev{self._clock}",
            "event": event,
        }
        return await self._send("events_api", payload, reply)

    async def home(self, pattern: str = "", user: str = "U1", timeout: float = 10) -> Message:
        """The user's Home tab, once what it shows matches the pattern."""

        def text() -> str:
            return self.homes[user].text if user in self.homes else ""

        await until(
            lambda: text() and re.search(pattern, text(), re.DOTALL),
            timeout,
            lambda: f"no {pattern!r} in {text()!r}; violations {self.violations}",
        )
        return self.homes[user]

    async def _send(self, kind: str, payload: Json, reply: Reply) -> Reply:
        if not self.sockets:
            raise ConnectionError(
                f"{reply.label}: the bot has no socket, so Slack would show an error"
            )
        key = str(uuid.uuid4())
        self._replies[key] = reply
        payload |= {"api_app_id": APP, "token": "legacy"} | (
            {} if kind == "events_api" else {"trigger_id": key}
        )
        payload |= {"response_url": f"{self._root}/respond/{key}"} if reply.channel else {}
        envelope = {
            "envelope_id": key,
            "type": kind,
            "accepts_response_payload": kind == "slash_commands",
        }
        await self.sockets[len(self._replies) % len(self.sockets)].send_json(
            envelope | {"payload": payload}
        )
        try:
            await until(lambda: reply.ack_seconds is not None, 3.05, str)
        except TimeoutError:
            self.violations.append(f"{reply.label}: no ack within 3 s")
        return reply

    # Transport.

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        kind, key = request.match_info["kind"], request.match_info["key"]
        if self.outage or (self.refuse_sockets and kind == "link"):
            self.calls.append((time.time(), key if kind == "api" else kind, "503"))
            return web.Response(
                status=503, text="<h1>Service unavailable</h1>", content_type="text/html"
            )
        if kind == "link":
            return await self._socket(request, key)
        name, headers = (
            key if kind == "api" else kind,
            {"x-oauth-scopes": ",".join(sorted(self.scopes))},
        )
        try:
            serve = {"api": self._api, "respond": self._response_url, "upload": self._upload}[kind]
            result, status = {"ok": True, **await serve(request, key)}, 200
        except RefusalError as refusal:
            self._note(name, refusal)
            result, status = {"ok": False, "error": refusal.error}, 200 if kind == "api" else 404
            result |= (
                {"response_metadata": {"messages": [f"[ERROR] {refusal.detail}"]}}
                if refusal.detail
                else {}
            )
        except web.HTTPTooManyRequests as limited:
            result, status = {"ok": False, "error": "ratelimited"}, 429
            headers["Retry-After"] = limited.headers["Retry-After"]
        self.calls.append((time.time(), name, str(result.get("error", "ok"))))
        if (
            name == "chat.postMessage"
            and result["ok"]
            and self.drop_next_post
            and request.transport
        ):
            self.drop_next_post = False
            request.transport.abort()
        if kind != "api" and result["ok"]:
            return web.Response(text="ok")
        return web.json_response(result, status=status, headers=headers)

    def _note(self, where: str, refusal: RefusalError) -> None:
        if refusal.detail:
            self.violations.append(f"{where}: {refusal}")

    async def _body(self, request: web.Request) -> Json:
        try:
            body = (
                await request.json()
                if request.content_type == "application/json"
                else dict(await request.post())
            )
            args = {
                key: value for key, value in {**request.query, **body}.items() if value is not None
            }
            nested = args.keys() & {"blocks", "attachments", "metadata", "files", "view"}
            return args | {
                key: json.loads(args[key]) for key in nested if isinstance(args[key], str)
            }
        except (TypeError, ValueError) as error:
            raise RefusalError("invalid_json", str(error)) from error

    async def _api(self, request: web.Request, method: str) -> Json:
        need(method in self._methods, "unknown_method", "not modelled by the stand-in")
        handler, scope, per_minute, required = self._methods[method]
        args, app_level = await self._body(request), method == "apps.connections.open"
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        token = token or ("" if app_level else str((await request.post()).get("token", "")))
        need(token, "not_authed")
        need(token in (self.bot_token, self.app_token), "invalid_auth")
        need((token == self.app_token) == app_level, "not_allowed_token_type")
        need(not scope or scope in self.scopes, "missing_scope")
        for name in required.split():
            need(args.get(name), "invalid_arguments", f"{name} is missing")
        for name in args.keys() & {
            "channel",
            "channel_id",
            "user",
            "users",
            "text",
            "ts",
            "thread_ts",
        }:
            need(isinstance(args[name], str), "invalid_arguments", f"{name} must be a string")
        if method in self.fail_next:
            raise RefusalError(self.fail_next.pop(method))
        self._spend(method, per_minute / 60, per_minute)
        try:
            return handler(args)
        except (AttributeError, TypeError, ValueError) as error:
            raise RefusalError("invalid_arguments", repr(error)) from error

    async def _socket(self, request: web.Request, ticket: str) -> web.StreamResponse:
        if (
            time.time() - self._tickets.pop(ticket, 0) > self.ticket_seconds
            or len(self.sockets) >= 10
        ):
            self.calls.append((time.time(), "link", "refused"))
            return web.Response(status=403, text="ticket used or expired, or too many sockets")
        socket = web.WebSocketResponse(timeout=1)
        await socket.prepare(request)
        await socket.send_json(
            {
                "type": "hello",
                "num_connections": len(self.sockets) + 1,
                "connection_info": {"app_id": APP},
                "debug_info": {},
            }
        )
        self.sockets.append(socket)
        try:
            async for frame in socket:
                if frame.type is WSMsgType.TEXT:
                    self._acknowledge(frame.json())
        finally:
            self.sockets = [each for each in self.sockets if each is not socket]
        return socket

    def _acknowledge(self, ack: Json) -> None:
        reply = self._replies.get(ack.get("envelope_id", ""))
        if reply is None or reply.ack_seconds is not None:
            return
        reply.ack_seconds, payload = time.time() - reply.sent, ack.get("payload") or {}
        if reply.ack_seconds <= 3.05 and any(
            payload.get(key) for key in ("text", "blocks", "attachments")
        ):
            try:
                need(
                    reply.label.startswith("/"),
                    "ignored",
                    "only a command's ack can carry a message",
                )
                self._answer(reply, payload)
            except RefusalError as refusal:
                self._note(f"ack of {reply.label}", refusal)

    async def _response_url(self, request: web.Request, key: str) -> Json:
        need(key in self._replies, "expired_url", "never issued")
        reply = self._replies[key]
        reply.url_uses += 1
        need(
            time.time() - reply.sent <= 1800, "expired_url", f"{reply.label} is over 30 minutes old"
        )
        need(reply.url_uses <= 5, "used_url", f"{reply.label} was answered over 5 times")
        self._answer(reply, await self._body(request))
        return {}

    def _answer(self, reply: Reply, args: Json) -> None:
        message = reply.source
        if message and flag(args.get("delete_original")):
            message.deleted = True
            if not any(args.get(key) for key in ("text", "blocks", "attachments")):
                return
        if message and not message.deleted and flag(args.get("replace_original", True)):
            message.revisions.append(self._revision(args))
        else:
            public = args.get("response_type") == "in_channel"
            message = self._store(reply.channel, args, None if public else reply.user)
        reply.messages += [] if message in reply.messages else [message]
