"""What the bot says, as plain values. Nothing in a card is markup; each chat escapes all of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["info", "trouble", "good"]
Audience = Literal["channel", "oncall"]

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Button:
    label: str
    action: str
    value: str
    style: Literal["primary", "danger"] | None = None


@dataclass(frozen=True)
class Card:
    title: str
    tone: Tone = "info"
    lines: tuple[str, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()
    table: tuple[tuple[str, ...], ...] = ()  # the first row holds the headings
    excerpt: str = ""  # shown as it is, in a fixed-width font
    mention: tuple[str, ...] = ()  # Unix accounts
    buttons: tuple[Button, ...] = ()


@dataclass(frozen=True)
class Notice:
    """A message to deliver. A later notice with the same key edits it."""

    key: str
    card: Card
    audience: Audience = "channel"
    thread: str | None = None  # the key of the message that it answers


@dataclass(frozen=True)
class Reply:
    """The answer to a command or a button."""

    card: Card
    failed: bool = False
    cancel: str | None = None  # the id of the cancel that the card reports on


def harmless(text: str, *, lines: bool = False) -> str:
    """Text that moves no cursor and, unless it may have `lines`, starts no line."""
    text = _CONTROL.sub("", _ESCAPE_SEQUENCE.sub("", text))
    return text if lines else re.sub(r"[\n\t]", " ", text)


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    rows = [[harmless(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
