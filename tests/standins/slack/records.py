"""The records that the Slack stand-in keeps, for tests to inspect."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar

from tests.standins.slack.block_rules import (
    Json,
    nodes,
    strings,
)

Visibility = Literal["channel", "dm", "ephemeral", "home"]
T = TypeVar("T")


async def until(probe: Callable[[], T | None], timeout: float, problem: Callable[[], str]) -> T:
    deadline = time.monotonic() + timeout
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {timeout} s: {problem()}")
        await asyncio.sleep(0.01)
    return found


@dataclass(frozen=True)
class Button:
    """A button in a message's blocks."""

    text: str
    action_id: str
    block_id: str
    value: str | None
    confirm: Json | None


@dataclass(frozen=True)
class Option:
    """An option of an overflow menu or of a drop-down list."""

    text: str
    value: str
    kind: str  # "overflow" or "static_select"
    action_id: str
    block_id: str
    beside: str  # the text of the section that holds the menu
    selected: bool


@dataclass
class Revision:
    """One version of a message: `content` holds its text, blocks and attachments."""

    content: Json
    mentions: set[str]  # every live mention: user and group ids, "@here", "@channel", "@everyone"
    at: float = field(default_factory=time.time)

    @cached_property  # a wait reads it many times a second
    def text(self) -> str:
        """All the text, entities decoded; other markup (`*bold*`, `<@U1>`, links) stays as sent."""
        return (
            "\n".join(strings(self.content))
            .replace("&lt;", "<")
            .replace("&gt;", ">")
            .replace("&amp;", "&")
        )

    @property
    def buttons(self) -> list[Button]:
        return [
            Button(
                e["text"]["text"],
                e["action_id"],
                block["block_id"],
                e.get("value"),
                e.get("confirm"),
            )
            for block in nodes(self.content)
            if block.get("type") in ("section", "actions")
            for e in nodes(block)
            if e.get("type") == "button"
        ]

    @property
    def options(self) -> list[Option]:
        return [
            Option(
                option["text"]["text"],
                option["value"],
                e["type"],
                e["action_id"],
                block["block_id"],
                block.get("text", {}).get("text", ""),
                option == e.get("initial_option"),
            )
            for block in nodes(self.content)
            if block.get("type") in ("section", "actions")
            for e in nodes(block)
            for option in e.get("options", ())
        ]


@dataclass(eq=False)
class Message:
    """A message that the bot posted, with all its revisions."""

    channel: str
    ts: str
    thread_ts: str | None
    visibility: Visibility
    user: str | None  # the only reader of a DM, an ephemeral message or a Home tab
    revisions: list[Revision]
    arrived: float = field(default_factory=time.time)
    pings: set[str] = field(
        default_factory=set
    )  # who was notified, groups expanded; edits add nobody
    metadata: Json | None = None
    broadcast: bool = False
    deleted: bool = False  # set it to play a person deleting the message

    @property
    def text(self) -> str:
        return self.revisions[-1].text

    @property
    def buttons(self) -> list[Button]:
        return self.revisions[-1].buttons

    @property
    def options(self) -> list[Option]:
        return self.revisions[-1].options

    @property
    def mentions(self) -> set[str]:
        """Every mention that was ever live here, whether or not it notified anyone."""
        return {each for revision in self.revisions for each in revision.mentions}

    def matches(self, pattern: str, since: float = 0) -> bool:
        return any(r.at >= since and re.search(pattern, r.text, re.DOTALL) for r in self.revisions)


@dataclass(eq=False)
class Reply:
    """What came back through one request's ack payload and response_url."""

    label: str
    channel: str
    user: str
    source: Message | None = None  # the message clicked
    sent: float = field(default_factory=time.time)  # subtract 1800 to expire the response_url
    ack_seconds: float | None = None
    url_uses: int = 0
    messages: list[Message] = field(default_factory=list)

    async def wait(self, pattern: str = "", timeout: float = 30) -> Message:
        return await until(
            lambda: next((m for m in self.messages if m.matches(pattern, self.sent)), None),
            timeout,
            lambda: f"{self.label}: no {pattern!r} in {[m.text for m in self.messages]}",
        )


@dataclass
class Channel:
    """A channel of the stand-in workspace."""

    name: str
    member: bool = True  # whether the bot is in it
    private: bool = False
    archived: bool = False
    absent: set[str] = field(default_factory=set)  # users who are not in it
    # The error that each kind of post gets, as in a read-only channel or a locked thread.
    refuses_posts: str | None = None
    refuses_replies: str | None = None


@dataclass
class File:
    """A file that the bot has uploaded, or has begun to upload."""

    id: str
    name: str
    length: int
    data: bytes | None = None
    title: str = ""
    completed: float = math.inf
    message: Message | None = None  # the message that shared it
