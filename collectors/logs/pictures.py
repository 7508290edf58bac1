"""Turns successive pictures of a terminal into the text that was printed between them.

A picture holds the terminal's latest lines. From one to the next, lines leave at the top, arrive at
the bottom, and are redrawn near the bottom. The two are lined up by their content, because no
line number survives a full history, `clear` or a resize.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from collectors.logs.bars import find_bar
from collectors.logs.lines import CURSOR_UP

_KEPT_LINES = 200
_MAX_REDRAWN_LINES = 100  # only lines on the visible screen can be redrawn
_MAX_CANDIDATES = 300
_MAX_NESTED_BARS = 6
_ANCHOR_CHARS = 2000


@dataclass(frozen=True)
class Picture:
    """A terminal's latest lines, oldest first, with wrapped lines joined and none blank."""

    lines: Sequence[str] = ()
    width: int = 0
    is_whole: bool = True  # the terminal holds no earlier lines


class Transcript:
    """Remembers a terminal's latest picture, and says what each later one adds."""

    def __init__(self, first: Picture) -> None:
        self._remember(first)

    def _remember(self, picture: Picture) -> None:
        self._lines, self._width = picture.lines[-_KEPT_LINES:], picture.width
        self._is_whole = picture.is_whole and len(picture.lines) <= _KEPT_LINES

    def reaches_back(self, picture: Picture) -> bool:
        """Whether the picture has all the lines that were printed since the latest one."""
        return picture.is_whole or self._overlap(picture) is not None

    def advance(self, picture: Picture) -> str:
        """Return the lines that are new or redrawn in the picture, as `as_text` writes them."""
        old_end, new_end = self._overlap(picture) or (len(self._lines), 0)
        replaced = self._lines[old_end:]
        self._remember(picture)
        lines = with_nesting(picture.lines)[new_end:]
        unchanged = {
            index
            for index, (old, new) in enumerate(zip(replaced, picture.lines[new_end:], strict=False))
            if old == new
        }
        fresh = [line for index, line in enumerate(lines) if index not in unchanged]
        return ("" if replaced or not fresh else "\n") + as_text(fresh)

    def _overlap(self, picture: Picture) -> tuple[int, int] | None:
        """Return where the shared lines end in the old picture and in the new, if there are any."""
        count = len(self._lines)
        if self._is_whole and picture.is_whole and picture.lines[:count] == self._lines:
            return count, count
        found = _shared_lines(self._lines, picture.lines)
        if picture.width != self._width and (end := _end_of_text(self._lines, picture.lines)):
            return max(found or (0, 0), (len(self._lines), end), key=lambda ends: ends[1])
        return found


def as_text(lines: Sequence[str]) -> str:
    """Join the lines. The last ends in a carriage return, since it may yet be drawn over."""
    return "\n".join(lines) + "\r" if lines else ""


def with_nesting(lines: Sequence[str]) -> list[str]:
    """Mark the bars that end the picture below an unfinished bar, as tqdm does in a file."""
    marked, outer = list(lines), None
    for index in reversed(range(max(0, len(lines) - _MAX_NESTED_BARS), len(lines))):
        if not (bar := find_bar(lines[index])):
            break
        if bar.done != bar.total:
            outer = index
    if outer is not None:
        marked[outer + 1 :] = [line + CURSOR_UP for line in lines[outer + 1 :]]
    return marked


def _shared_lines(old: Sequence[str], new: Sequence[str]) -> tuple[int, int] | None:
    """Find the longest stretch of equal lines that begins at the top of either picture.

    Where identical lines allow several answers, the one that leaves the fewest new lines wins: to
    miss a repeated line does no harm, but to read an old error again would.
    """
    best = (0, 0, 0)
    for old_at, new_at in _starts(old, new):
        length = 0
        for before, after in zip(old[old_at:], new[new_at : new_at + len(old)], strict=False):
            if before != after:
                break
            length += 1
        if length and len(old) - old_at - length <= _MAX_REDRAWN_LINES:
            best = max(best, (length, new_at + length, old_at + length))
    length, new_end, old_end = best
    return (old_end, new_end) if length else None


def _starts(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the places at which one picture's top line is found in the other.

    The second line is tried too, as the first may be only the end of a wrapped line.
    """
    for top, line in enumerate(new[:2]):
        yield from ((at, top) for at, other in enumerate(old) if other == line)
    for top, line in enumerate(old[:2]):
        places = (at for at in reversed(range(len(new))) if new[at] == line)
        yield from ((top, at) for at in islice(places, _MAX_CANDIDATES))


def _end_of_text(old: Sequence[str], new: Sequence[str]) -> int | None:
    """Return how many new lines the old text covers, however the two are broken into lines."""
    old_parts, new_parts = (["".join(line.split()) for line in lines] for lines in (old, new))
    text, ends = "".join(new_parts), list(accumulate(map(len, new_parts)))
    for redrawn in range(min(_MAX_NESTED_BARS, len(old))):
        anchor = "".join(old_parts[: len(old) - redrawn])[-_ANCHOR_CHARS:]
        if (at := text.rfind(anchor)) >= 0:
            return sum(end <= at + len(anchor) for end in ends)
    return None
