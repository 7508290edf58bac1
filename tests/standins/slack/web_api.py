"""The Web API methods that the stand-in models."""

import json
import math
import re
import time
import uuid
from collections.abc import Callable

from aiohttp import web

from tests.standins.slack.block_rules import Json, flag, need
from tests.standins.slack.records import Channel, File, Message
from tests.standins.slack.workspace import BOT, BOT_USER, TEAM, Workspace


class WebApi(Workspace):
    """A workspace that answers Slack's Web API methods, with their scopes and rate limits."""

    def __init__(self) -> None:
        super().__init__()
        self.rate_limit, self.burst = True, 4
        self._tickets: dict[str, float] = {}
        self._uploads: dict[str, File] = {}
        self._buckets: dict[str, tuple[float, float, float]] = {}
        self._root = ""
        self._methods: dict[str, tuple[Callable[[Json], Json], str, int, str]] = {
            # handler, scope, calls a minute, required arguments
            "apps.connections.open": (self._open_connection, "", 50, ""),
            "auth.test": (self._auth_test, "", 600, ""),
            "chat.postMessage": (self._post, "chat:write", 300, "channel"),
            "chat.update": (self._update, "chat:write", 50, "channel ts"),
            "chat.postEphemeral": (self._post_ephemeral, "chat:write", 100, "channel user"),
            "chat.getPermalink": (self._permalink, "", 600, "channel message_ts"),
            "conversations.open": (self._open_dm, "im:write", 50, "users"),
            "conversations.info": (self._channel_info, "channels:read", 50, "channel"),
            "conversations.history": (
                lambda args: self._read(args | {"ts": None}),
                "",
                50,
                "channel",
            ),
            "conversations.replies": (self._read, "", 50, "channel ts"),
            "users.info": (
                lambda args: self._user(args["user"], "user_not_found"),
                "users:read",
                100,
                "user",
            ),
            "users.lookupByEmail": (self._lookup, "users:read.email", 50, "email"),
            "usergroups.users.list": (self._group_users, "usergroups:read", 20, "usergroup"),
            "files.getUploadURLExternal": (
                self._start_upload,
                "files:write",
                100,
                "filename length",
            ),
            "files.completeUploadExternal": (self._complete_upload, "files:write", 100, "files"),
            "views.publish": (self._publish, "", 100, "user_id view"),
        }

    def _spend(self, key: str, per_second: float, burst: int) -> None:
        if not self.rate_limit:
            return
        now = time.monotonic()
        tokens, then, barred = self._buckets.get(key, (burst, now, 0))
        if now >= barred - 0.05:
            tokens = min(burst, tokens + (now - then) * per_second)
            barred = 0 if tokens >= 0.95 else now + math.ceil((1 - tokens) / per_second)
            self._buckets[key] = (tokens if barred else tokens - 1, now, barred)
        elif now - then > 0.5:  # anything sooner may have been in flight when the 429 went out
            self.violations.append(f"{key}: called again before Retry-After had passed")
        if barred:
            raise web.HTTPTooManyRequests(
                headers={"Retry-After": str(math.ceil(round(barred - now, 3)))}
            )

    def _open_connection(self, _: Json) -> Json:
        ticket = uuid.uuid4().hex
        self._tickets[ticket] = time.time()
        return {"url": f"{self._root.replace('http', 'ws')}/link/{ticket}"}

    def _auth_test(self, _: Json) -> Json:
        return {
            "url": f"{self._root}/",
            "team": "Stand-in",
            "team_id": TEAM,
            "user": "bot",
            "user_id": BOT_USER,
            "bot_id": BOT,
            "is_enterprise_install": False,
        }

    def _post(self, args: Json) -> Json:
        channel = self._channel(args["channel"], posting=True)
        limits = self.channels.get(channel, Channel(""))
        refusal = limits.refuses_replies if args.get("thread_ts") else limits.refuses_posts
        need(not refusal, refusal or "")
        self._spend(f"chat.postMessage to {channel}", 1, self.burst)
        message = self._store(channel, args)
        return {"channel": channel, "ts": message.ts, "message": self._wire(message)}

    def _post_ephemeral(self, args: Json) -> Json:
        channel, user = self._channel(args["channel"], posting=True), args["user"]
        present = (
            self.users.keys() - self.channels[channel].absent
            if channel in self.channels
            else {channel[1:]}
        )
        need(user in present, "user_not_in_channel")
        return {"message_ts": self._store(channel, args, user).ts}

    def _update(self, args: Json) -> Json:
        message = self._find(self._channel(args["channel"], joined=False), args["ts"])
        need(not self.channels.get(message.channel, Channel("")).archived, "is_inactive")
        need(len(args.get("text", "")) <= 4000, "msg_too_long", "text is over 4,000 characters")
        need(args.keys() & {"text", "blocks", "attachments"}, "no_text", "nothing to update")
        kept = {
            k: v
            for k, v in message.revisions[-1].content.items()
            if k != "blocks" or "text" not in args
        }
        message.revisions.append(self._revision(kept | args))
        message.metadata = self._metadata(args) if "metadata" in args else message.metadata
        return {"channel": message.channel, "ts": message.ts, "message": self._wire(message)}

    def _permalink(self, args: Json) -> Json:
        message = self._find(self._channel(args["channel"], joined=False), args["message_ts"])
        link = f"{self._root}/archives/{message.channel}/p{message.ts.replace('.', '')}"
        return {"channel": message.channel, "permalink": link}

    def _read(self, args: Json) -> Json:
        channel = self._channel(args["channel"])
        kind = (
            "im"
            if self._dm_user(channel)
            else "groups"
            if self.channels[channel].private
            else "channels"
        )
        need(f"{kind}:history" in self.scopes, "missing_scope")
        low, high = float(args.get("oldest") or 0), float(args.get("latest") or math.inf)
        edges = (low, high) if flag(args.get("inclusive")) else ()
        found = [
            m for m in self._stored(channel) if low < float(m.ts) < high or float(m.ts) in edges
        ]
        if args["ts"]:
            parent = self._find(channel, args["ts"], "thread_not_found")
            found = [parent, *(m for m in found if m.thread_ts == parent.ts)]
        else:
            found = [m for m in reversed(found) if not m.thread_ts or m.broadcast]
        start = int(args.get("cursor") or 0)
        end = start + min(int(args.get("limit") or (1000 if args["ts"] else 100)), 999)
        page = [
            self._wire(m, all_metadata=flag(args.get("include_all_metadata")))
            for m in found[start:end]
        ]
        more = end < len(found)
        return {
            "messages": page,
            "has_more": more,
            "response_metadata": {"next_cursor": str(end) if more else ""},
        }

    def _open_dm(self, args: Json) -> Json:
        need(args["users"] in self.users, "user_not_found")
        return {"channel": {"id": f"D{args['users']}"}}

    def _channel_info(self, args: Json) -> Json:
        key = self._channel(args["channel"], joined=False)
        channel = self.channels.get(key, Channel("", private=True))
        return {
            "channel": {
                "id": key,
                "name": channel.name,
                "is_member": channel.member,
                "is_private": channel.private,
                "is_archived": channel.archived,
            }
        }

    def _user(self, user: str, error: str) -> Json:
        need(user in self.users, error)
        profile = {"email": self.users[user]} if "users:read.email" in self.scopes else {}
        return {
            "user": {
                "id": user,
                "team_id": TEAM,
                "name": self._name(user),
                "deleted": False,
                "tz": self.timezones.get(user, "America/Los_Angeles"),
                "profile": profile,
            }
        }

    def _lookup(self, args: Json) -> Json:
        by_email = {email.lower(): user for user, email in self.users.items()}
        return self._user(by_email.get(args["email"].lower(), ""), "users_not_found")

    def _group_users(self, args: Json) -> Json:
        need(args["usergroup"] in self.groups, "no_such_subteam")
        return {"users": self.groups[args["usergroup"]]}

    def _start_upload(self, args: Json) -> Json:
        need(
            re.fullmatch(r"[1-9]\d*", str(args["length"])),
            "missing_argument",
            "length must be positive",
        )
        need(
            len(args.get("alt_txt", "")) <= 1000,
            "alt_txt_too_large",
            "alt_txt is over 1,000 characters",
        )
        file = File(f"F{len(self._uploads) + 1:010}", args["filename"], int(args["length"]))
        self._uploads[file.id] = file
        return {"file_id": file.id, "upload_url": f"{self._root}/upload/{file.id}"}

    async def _upload(self, request: web.Request, key: str) -> Json:
        need(key in self._uploads, "file_not_found", "never issued")
        form = await request.post() if request.content_type == "multipart/form-data" else {}
        parts = [part.file.read() for part in form.values() if isinstance(part, web.FileField)]
        data = parts[0] if parts else await request.read()
        need(
            len(data) == self._uploads[key].length,
            "invalid_arguments",
            "size differs from the stated length",
        )
        self._uploads[key].data = data
        return {}

    def _complete_upload(self, args: Json) -> Json:
        pending = {key: f for key, f in self._uploads.items() if f.data and f.completed == math.inf}
        need(
            all(f.get("id") in pending for f in args["files"]),
            "file_not_found",
            "not uploaded, or completed twice",
        )
        files, message = [pending[each["id"]] for each in args["files"]], None
        if target := args.get("channel_id") or args.get("channels"):
            target = f"D{target}" if target in self.users and not args.get("channel_id") else target
            comment = args.get("initial_comment")
            content = {"text": comment} if comment else {"blocks": args.get("blocks")}
            message = self._store(
                self._channel(target), content | {"thread_ts": args.get("thread_ts")}, empty=True
            )
        for file, given in zip(files, args["files"], strict=True):
            file.title, file.completed, file.message = (
                given.get("title", file.name),
                time.time(),
                message,
            )
        self.files += files
        return {
            "files": [
                {"id": f.id, "title": f.title, "permalink": f"{self._root}/files/{f.id}"}
                for f in files
            ]
        }

    def _publish(self, args: Json) -> Json:
        user, view = args["user_id"], args["view"]
        need(
            user in self.users and view.get("type") == "home",
            "invalid_arguments",
            "needs a user and a home view",
        )
        need(self.has_home_tab, "not_enabled")
        unknown = view.keys() - {"type", "blocks", "private_metadata", "callback_id", "external_id"}
        need(not unknown, "invalid_arguments", f"a home view has no {unknown}")
        need("blocks" in view, "invalid_arguments", "a view needs blocks")
        need(len(json.dumps(view)) <= 250_000, "view_too_large", "the view is over 250 kB")
        revision = self._revision({"blocks": view.get("blocks")}, home=True)
        self.homes.setdefault(
            user, Message("", self._ts(), None, "home", user, [])
        ).revisions.append(revision)
        return {"view": view | {"id": f"V{user}"}}
