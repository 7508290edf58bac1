"""The bot's messages as plain values, and helpers that lay them out as text.

Nothing in a card is markup. Each receiver renders a card and escapes all of its text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

Tone = Literal["info", "trouble", "good"]
# Where a notice goes: the alerts channel, the on-call channel, or a direct message.
Audience = Literal["channel", "oncall", "direct"]

ENDINGS = "endings"  # the topic of the notices that say how a run has ended
CANCELS = "cancels"  # the topic of the notices about a cancel or a restart

_MAX_CELL_CHARS = 200  # so that one long cell cannot push the others out of a line
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
# Control characters but tab and newline, Unicode separators, bidirectional controls and surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Button:
    """A button on a card."""

    label: str
    action: str  # selects the handler of a click
    value: str  # passed to the handler, such as an alert's id
    style: Literal["primary", "danger"] | None = None


@dataclass(frozen=True)
class Item:
    """One entry of a list, such as a run, with what can be done to it."""

    text: str
    details: str = ""  # a second line
    buttons: tuple[Button, ...] = ()
    notes: tuple[str, ...] = ()  # further lines

    @property
    def all_lines(self) -> tuple[str, ...]:
        return tuple(line for line in (self.text, self.details, *self.notes) if line)


@dataclass(frozen=True)
class Menu:
    """A question with a list of answers. Choosing an answer acts like pressing a button."""

    label: str
    action: str
    options: tuple[tuple[str, str], ...]  # pairs of label and value
    selected: str | None = None  # the value of the current answer


@dataclass(frozen=True)
class Card:
    """The content of one message, independent of where it is shown."""

    title: str
    tone: Tone = "info"
    lines: tuple[str, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()  # pairs of label and value
    table: tuple[tuple[str, ...], ...] = ()  # the first row holds the headings
    excerpt: str = ""  # shown as it is, in a fixed-width font
    mention: tuple[str, ...] = ()  # the Unix accounts to notify
    calls_oncall: bool = False  # also mention whoever is on call
    buttons: tuple[Button, ...] = ()
    # A list. A chat shows it in place of `excerpt`, or else of `table`, which suit a terminal.
    items: tuple[Item, ...] = ()
    menus: tuple[Menu, ...] = ()
    summary: str = ""  # what a push notification adds to the title, such as the suspect rank


@dataclass(frozen=True)
class Notice:
    """A card to deliver, and where. A later notice with the same key edits the message."""

    key: str
    card: Card
    audience: Audience = "channel"
    thread: str | None = None  # the key of the message in whose thread this is a reply
    to: str | None = None  # the Unix account that a direct message is for
    person: str | None = None  # alternatively, the recipient's id in the chat
    if_posted: bool = False  # only edit an existing message; never post a new message
    topic: str = ""  # the name of its alert's rule, or a topic such as `ENDINGS`; may be empty
    runs: tuple[str, ...] = ()  # the ids of the runs that it is about
    members: tuple[str, ...] = ()  # ids in the chat, to mention beside the card's accounts
    urgent: bool = False  # it reaches owners and deputies whatever their settings
    asked_by: str | None = None  # the reader whose request it answers, whom it always reaches
    copy_of: str | None = None  # for one reader's direct copy: the key of the original


@dataclass(frozen=True)
class Reply:
    """The answer to a command or a button."""

    card: Card
    failed: bool = False
    cancel: str | None = None  # the id of the cancel that the card reports on
    shared: bool = False  # shown to everyone in the conversation, not only the caller


def strip_control_chars(text: str, *, lines: bool = False) -> str:
    """Remove terminal escapes and control characters.

    Newlines and tabs are kept if `lines` is true, and otherwise become spaces.
    """
    text = _CONTROL.sub("", _ESCAPE_SEQUENCE.sub("", text))
    return text if lines else re.sub(r"[\n\t]", " ", text)


def shorten(text: str, most: int) -> str:
    """Cut the text to at most `most` characters, ending with an ellipsis if it was cut."""
    return text if len(text) <= most else f"{text[: most - 1]}…"


def joined(*parts: str | None) -> str:
    """Join the parts that are not empty into one line of an `Item`."""
    return " · ".join(part for part in parts if part)


def rows_as_items(table: Sequence[Sequence[str]]) -> tuple[Item, ...]:
    """Return each row as an item: its first cell, and then the others with their headings."""
    headings, *rows = table
    items = []
    for row in rows:
        first, *cells = (shorten(cell.strip(), _MAX_CELL_CHARS) for cell in row)
        named = (
            f"{cell}%" if heading.strip() == "%" else f"{heading.strip().lower()} {cell}".strip()
            for heading, cell in zip(headings[1:], cells, strict=True)
            if cell not in ("", "-")
        )
        items.append(Item(first, joined(*named)))
    return tuple(items)


def align_columns(table: Sequence[Sequence[str]]) -> list[str]:
    """Return the table as lines with padded columns, for a fixed-width font."""
    rows = [[strip_control_chars(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def wrap_columns(table: Sequence[Sequence[str]], width: int) -> list[str]:
    """Lay a table out in `width` characters. Columns that do not fit go on indented lines below."""
    if not table:
        return []
    widths = [
        max(len(strip_control_chars(cell)) for cell in column)
        for column in zip(*table, strict=True)
    ]
    starts, used = [0], 0  # the first column of each line, and the current line's width
    for index, column in enumerate(widths):
        if used and used + column > width:
            starts, used = [*starts, index], 2
        used += column + 2
    parts = [
        align_columns([row[a:b] for row in table]) for a, b in pairwise([*starts, len(widths)])
    ]
    lines = []
    for row in zip(*parts, strict=True):
        for position, line in enumerate(row):
            if line:
                lines.append(f"  {line}" if position else line)
    return lines
