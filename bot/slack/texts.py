"""Block Kit's text objects, escaped and within Slack's size limits."""

from collections.abc import Iterator, Sequence

from bot.slack.api import Json
from bot.text.cards import strip_control_chars

_MAX_SECTION_CHARS = 2900  # Slack allows 3,000
_MAX_LINE_CHARS = 1000


def escape(text: str, max_chars: int = _MAX_LINE_CHARS) -> str:
    """Escape Slack's markup characters, then shorten the result to `max_chars`."""
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    if len(escaped) <= max_chars:
        return escaped
    shortened = escaped[: max_chars - 1]
    head, ampersand, tail = shortened.rpartition("&")
    if ampersand and ";" not in tail:  # the cut fell inside an entity such as &amp;
        shortened = head
    return f"{shortened}…"


def escape_line(text: str, max_chars: int = _MAX_LINE_CHARS) -> str:
    """Escape the text as one line, without control characters."""
    return escape(strip_control_chars(text), max_chars)


def plain_text(escaped: str) -> Json:
    return {"type": "plain_text", "text": escaped, "emoji": False}


def label(text: str, max_chars: int) -> Json:
    """Return one line of plain text. It is never empty, because Slack refuses an empty text."""
    return plain_text(escape_line(text, max_chars).strip() or "…")


def plain_section(escaped: str) -> Json:
    return {"type": "section", "text": plain_text(escaped)}


def mrkdwn_section(escaped: str) -> Json:
    # Without `verbatim`, a bare @here in someone's text becomes a mention.
    return {"type": "section", "text": {"type": "mrkdwn", "text": escaped, "verbatim": True}}


def pack_sections(lines: Sequence[str], chars_left: int) -> Iterator[str]:
    """Join whole lines into as few section texts as possible.

    Once `chars_left` is used up, a final line gives the number of lines that were left out.
    """
    section = ""
    for number, line in enumerate(lines):
        chars_left -= len(line) + 1
        shown = line if chars_left >= 0 else f"… and {len(lines) - number} more lines"
        if not fits_section(section, shown):
            if section.strip():
                yield section
            section = ""
        section += f"\n{shown}" if section else shown
        if chars_left < 0:
            break
    if section.strip():
        yield section


def fits_section(*texts: str) -> bool:
    return sum(map(len, texts)) < _MAX_SECTION_CHARS


def count_chars(blocks: object) -> int:
    """Return the length of all the text that the blocks show, which Slack limits for a message."""
    if isinstance(blocks, list):
        return sum(map(count_chars, blocks))
    if not isinstance(blocks, dict):
        return 0
    text = blocks.get("text")
    return len(text) if isinstance(text, str) else count_chars(list(blocks.values()))
