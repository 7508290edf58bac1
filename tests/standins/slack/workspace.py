"""The stand-in's people, channels and messages."""

import re
import time
import uuid

from tests.standins.slack.block_rules import (
    CONTROLS,
    Json,
    RefusalError,
    check_blocks,
    flag,
    need,
    nodes,
    strings,
)
from tests.standins.slack.records import Channel, File, Message, Revision, Visibility

TEAM, APP, BOT, BOT_USER = "T0STANDIN", "A0STANDIN", "B0STANDIN", "U0STANDIN"
SCOPES = "commands chat:write im:write files:write users:read users:read.email usergroups:read"
SCOPES += " channels:read groups:read channels:history groups:history im:history"


class Workspace:
    """The state of the stand-in Slack workspace: its users, channels, messages and files."""

    def __init__(self) -> None:
        self.scopes = set(SCOPES.split())
        self.has_home_tab = True
        self.events = {"app_home_opened"}  # those that the app has subscribed to
        self.users = {"U1": "alice@example.com", "U2": "bob@example.com", "U3": "carol@example.com"}
        self.timezones: dict[str, str] = {}  # {"U1": "Europe/Berlin"}
        self.groups: dict[str, list[str]] = {}  # {"S1": ["U2", "U3"]}
        self.channels = {"C1": Channel("gpu-alerts"), "C2": Channel("random", member=False)}
        self.messages: list[Message] = []
        self.homes: dict[str, Message] = {}
        self.files: list[File] = []
        self.violations: list[str] = []
        self.file_ready_seconds = 1.0
        self._clock = 0

    def install(self, manifest: Json) -> None:
        """Give the app only the scopes, the tab and the events that its manifest asks for."""
        self.scopes = set(manifest["oauth_config"]["scopes"]["bot"])
        self.has_home_tab = manifest["features"]["app_home"].get("home_tab_enabled", False)
        subscriptions = manifest.get("settings", {}).get("event_subscriptions", {})
        self.events = set(subscriptions.get("bot_events", ()))

    def _ts(self) -> str:
        self._clock = max(self._clock + 1, time.time_ns() // 1000)
        return f"{self._clock // 10**6}.{self._clock % 10**6:06}"

    def _name(self, key: str) -> str:
        return (
            self.channels[key].name
            if key in self.channels
            else self.users.get(key, "directmessage").split("@")[0]
        )

    def _dm_user(self, channel: str) -> str | None:
        return channel[1:] if channel.startswith("D") and channel[1:] in self.users else None

    def _channel(self, given: str, *, posting: bool = False, joined: bool = True) -> str:
        """Resolve to a channel id. Only posting accepts a channel's name or a user's id."""
        aliases = {prefix + c.name: key for key, c in self.channels.items() for prefix in ("", "#")}
        aliases |= {user: f"D{user}" for user in self.users}
        need(
            posting or given not in aliases,
            "channel_not_found",
            f"this method needs a channel id, not {given}",
        )
        key = aliases.get(given, given)
        channel = Channel("", private=True) if self._dm_user(key) else self.channels.get(key)
        if channel is None or (channel.private and not channel.member):
            raise RefusalError("channel_not_found")
        need(
            channel.member or not joined or (posting and "chat:write.public" in self.scopes),
            "not_in_channel",
        )
        need(not (posting and channel.archived), "is_archived")
        return key

    def _stored(self, channel: str) -> list[Message]:
        return [
            m
            for m in self.messages
            if m.channel == channel and m.visibility != "ephemeral" and not m.deleted
        ]

    def _find(self, channel: str, ts: str, error: str = "message_not_found") -> Message:
        found = [m for m in self._stored(channel) if m.ts == ts]
        need(found, error)
        return found[0]

    def _revision(self, args: Json, *, home: bool = False, empty: bool = False) -> Revision:
        content = {key: args[key] for key in ("text", "blocks", "attachments") if args.get(key)}
        need(content or home or empty, "no_text", "the message is empty")
        attached = content.get("attachments", [])
        well_formed = isinstance(attached, list) and all(
            isinstance(each, dict) for each in attached
        )
        need(well_formed, "invalid_attachments", "attachments must be an array of objects")
        need(len(attached) <= 100, "too_many_attachments", "over 100 attachments")
        groups = [each.get("blocks", []) for each in (content, *attached)]
        for blocks in groups:
            check_blocks(blocks, 100 if home else 50)
            for block in blocks:
                block.setdefault("block_id", uuid.uuid4().hex[:5])
        need(
            home or sum(map(len, strings(groups))) <= 12_000,
            "msg_blocks_too_long",
            "over 12,000 characters",
        )
        if len(content.get("text", "")) > 4000:
            self.violations.append("text is over 4,000 characters, so chat.update would refuse it")
            content["text"] = content["text"][:40_000]
        # Pairs of (markup, whether a bare @here in it is turned into a mention).
        linked = flag(args.get("link_names")) or args.get("parse") == "full"
        legacy = [{"text": content.get("text")}, *(each | {"blocks": None} for each in attached)]
        markup = [(text, linked) for text in strings(legacy)]
        mentions: set[str] = set()
        ready = [
            file.id
            for file in self.files
            if time.time() - file.completed >= self.file_ready_seconds
        ]
        for node in nodes(groups):
            kind = node.get("type")
            if kind in CONTROLS:
                node.setdefault("action_id", uuid.uuid4().hex[:5])
            elif kind in ("mrkdwn", "markdown"):
                markup.append((node["text"], not node.get("verbatim")))
            elif kind in ("user", "usergroup", "broadcast"):
                mentions.add(
                    node.get("user_id") or node.get("usergroup_id") or f"@{node.get('range')}"
                )
            elif "slack_file" in node:
                need(any(each in str(node["slack_file"]) for each in ready), "invalid_blocks")
        for text, automatic in markup:
            mentions.update(re.findall(r"<(?:@|!subteam\^)([A-Z0-9]+)(?:\|[^>]*)?>", text))
            mentions.update(
                f"@{word}" for word in re.findall(r"<!(here|channel|everyone)(?:\|[^>]*)?>", text)
            )
            mentions.update(
                re.findall(r"(?<![^\W_])@(?:here|channel|everyone)(?![^\W_])", text)
                if automatic
                else ()
            )
        return Revision(content, mentions)

    def _store(
        self, channel: str, args: Json, only_for: str | None = None, *, empty: bool = False
    ) -> Message:
        revision, owner, thread = (
            self._revision(args, empty=empty),
            self._dm_user(channel),
            args.get("thread_ts"),
        )
        parent = next((m for m in self.messages if (m.channel, m.ts) == (channel, thread)), None)
        if thread and (parent is None or parent.thread_ts):
            self.violations.append(f"thread_ts {thread} is not a top-level message in {channel}")
        thread = (parent.thread_ts or parent.ts) if parent and not parent.deleted else None
        visibility: Visibility = "ephemeral" if only_for else "dm" if owner else "channel"
        message = Message(channel, self._ts(), thread, visibility, only_for or owner, [revision])
        message.broadcast, message.metadata = (
            flag(args.get("reply_broadcast")),
            self._metadata(args),
        )
        if visibility == "channel":
            named = {
                each
                for mention in revision.mentions
                for each in self.groups.get(mention, [mention])
            }
            present = self.users.keys() - self.channels.get(channel, Channel("")).absent
            message.pings = {
                each for each in named if each in present or (each[0] == "@" and not thread)
            }
        elif visibility == "dm" and owner:
            message.pings = {owner}
        self.messages.append(message)
        return message

    def _metadata(self, args: Json) -> Json | None:
        match args.get("metadata") or None:
            case {"event_type": str(kind), "event_payload": dict()} if re.fullmatch(
                r"[\w-]+", kind, re.ASCII
            ):
                return dict(args["metadata"])
            case invalid if invalid:
                self.violations.append(f"invalid_metadata_schema: ignored {invalid}")
        return None

    def _wire(self, message: Message, *, all_metadata: bool = True) -> Json:
        wire = {
            "type": "message",
            "user": BOT_USER,
            "bot_id": BOT,
            "app_id": APP,
            "ts": message.ts,
            "text": "",
        }
        replies = sum(m.thread_ts == message.ts for m in self._stored(message.channel))
        metadata = {
            k: v for k, v in (message.metadata or {}).items() if all_metadata or k == "event_type"
        }
        thread = message.ts if replies else message.thread_ts
        extras = {"thread_ts": thread, "reply_count": replies, "metadata": metadata}
        return (
            wire
            | message.revisions[-1].content
            | {key: value for key, value in extras.items() if value}
        )
