"""Turns the end of a log into the lines to show to a person."""

import re
from typing import NamedTuple

from collectors.host.masking import mask
from collectors.logs.bars import find_bar
from collectors.logs.lines import MAX_LINE_CHARS, clean, decoder_for

_MAX_TAIL_CHARS = 500


class Excerpt(NamedTuple):
    """The last bytes of a log, or of one run's part of it."""

    head: bytes = b""  # the log's first bytes, which decide its encoding
    data: bytes = b""
    mid_line: bool = False


def lines_of(excerpt: Excerpt, max_lines: int) -> list[str]:
    """Return the excerpt's last whole lines, as `last_lines` does."""
    text = decoder_for(excerpt.head).decode(excerpt.data)
    # Drop the partial first line: a secret cut off from its name would not be masked.
    if excerpt.mid_line:
        text = "".join(re.split(r"[\r\n]", text, maxsplit=1)[1:])
    return last_lines(text.replace("\0", ""), max_lines)


def last_lines(text: str, max_lines: int) -> list[str]:
    """Return the last lines as a terminal would show them, with secrets masked."""
    shown: list[str] = []
    later_bar = None
    for row in reversed(text.split("\n")):
        # Of the redraws that carriage returns separate, only the last is visible.
        draws = (clean(draw[:MAX_LINE_CHARS]).rstrip() for draw in reversed(row.split("\r")))
        if not (line := next(filter(None, draws), "")):
            continue
        bar = find_bar(line)
        # A nested bar takes a new line for each redraw, so only its last line is kept.
        this_bar = (bar.title, bar.total) if bar else None
        if this_bar is None or this_bar != later_bar:
            shown.append(mask(line)[:_MAX_TAIL_CHARS])
            if len(shown) == max_lines:
                break
        later_bar = this_bar
    return shown[::-1]
