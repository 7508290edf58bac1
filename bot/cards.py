"""What the bot says, as plain values. Nothing in a card is markup; each chat escapes all of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

Tone = Literal["info", "trouble", "good"]
Audience = Literal["channel", "oncall", "direct"]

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
    calls_oncall: bool = False
    buttons: tuple[Button, ...] = ()


@dataclass(frozen=True)
class Notice:
    """A message to deliver. A later notice with the same key edits it."""

    key: str
    card: Card
    audience: Audience = "channel"
    thread: str | None = None  # the key of the message that it answers
    to: str | None = None  # the Unix account that a direct one is for
    person: str | None = None  # or else their id in the chat
    if_posted: bool = False  # it is not worth posting, only keeping up to date


@dataclass(frozen=True)
class Reply:
    """The answer to a command or a button."""

    card: Card
    failed: bool = False
    cancel: str | None = None  # the id of the cancel that the card reports on
    shared: bool = False  # for everyone in the conversation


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


def folded(table: Sequence[Sequence[str]], width: int) -> list[str]:
    """For a narrow screen: the columns that do not fit go on indented lines below."""
    if not table:
        return []
    widths = [max(len(harmless(cell)) for cell in column) for column in zip(*table, strict=True)]
    starts, used = [0], 0
    for index, column in enumerate(widths):
        if used and used + column > width:
            starts, used = [*starts, index], 2
        used += column + 2
    parts = [aligned([row[a:b] for row in table]) for a, b in pairwise([*starts, len(widths)])]
    rows = zip(*parts, strict=True)
    return [f"  {line}" if n else line for row in rows for n, line in enumerate(row) if line]
