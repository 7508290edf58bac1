"""Following a growing file at the cost of its new bytes alone."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

from collectors.host.files import open_regular
from collectors.host.masking import mask
from collectors.logs.bars import find_bar
from collectors.logs.lines import MOST_LINE_CHARS, clean, decoder_for
from collectors.logs.reader import LogReader
from collectors.logs.reading import Reading
from collectors.logs.tensorboard import EventReader

_BLOCK_BYTES = 16 * 1024
_HISTORY_BYTES = 256 * 1024
_POLL_BYTES = 1024 * 1024
_POLL_S = 0.4
_ONE_SHOT_BYTES = 2 * 1024 * 1024
_ONE_SHOT_S = 10.0
_MOST_SCANNED_BYTES = 128 * 1024 * 1024
_HEAD_BYTES = 4096
_MARK_BYTES = 256
_TAIL_BYTES = 256 * 1024
_MOST_TAIL_CHARS = 500


class Follower(Protocol):
    problems: list[str]

    def poll(self) -> bool:
        """Read what is new, and say whether there was anything."""

    def reading(self, final: bool = False) -> Reading:
        """`final`: the writer has gone, so the last line is as whole as it will be."""

    def tail(self, lines: int) -> list[str]:
        """The last lines, fit to show: masked, plain, and with each bar drawn once."""

    def close(self) -> None: ...


def follow(
    path: Path,
    patterns: Sequence[str] = (),
    *,
    name: Path | None = None,
    skip_existing: bool = False,
    all_new: bool = False,
) -> Follower:
    """Open a log or an event file, or raise OSError.

    `path` may be /proc/PID/fd/1, with the file's ordinary path as `name`. What the file holds at
    the first poll is history: it gives no error, interruption or end, unless it is `all_new`.
    """
    follower = _FileFollower(path, name or path, patterns)
    follower.attached = all_new
    if skip_existing:
        follower.skip_to_end()
    return follower


def read_file(path: Path, patterns: Sequence[str] = ()) -> Reading:
    """Read a file once, errors and all. Of a huge one, only the end is read."""
    with closing(_FileFollower(path, path, patterns)) as follower:
        follower.read_new(_ONE_SHOT_BYTES, _ONE_SHOT_S)
        return follower.reading(final=True)


class _FileFollower:
    """Holds the file open, so that its last words can be read after its writer has gone."""

    def __init__(self, path: Path, name: Path, patterns: Sequence[str]) -> None:
        self._reader = EventReader() if "tfevents" in name.name else LogReader(patterns)
        self.problems = self._reader.problems
        self._path, self._name = path, name
        self._file = open_regular(path)
        self._opened = os.fstat(self._file.fileno())
        self._offset = 0
        self._mark = b""  # the bytes before the offset: if they change, the file was rewritten
        self.attached = False

    def poll(self) -> bool:
        if not self.attached:
            found = self.read_new(_HISTORY_BYTES, _POLL_S)
            self._reader.mark_history()
            self.attached = True
            return found
        found = self.read_new(_POLL_BYTES, _POLL_S)
        return (self._rotate() and self.read_new(_POLL_BYTES, _POLL_S)) or found

    def reading(self, final: bool = False) -> Reading:
        return self._reader.reading(final)

    def tail(self, lines: int) -> list[str]:
        if isinstance(self._reader, EventReader) or lines <= 0:
            return []
        size = self._size()
        start = max(0, size - _TAIL_BYTES) & ~1
        text = decoder_for(self._read(0, 2)).decode(self._read(start, size - start))
        if start:  # a secret that has lost its name would not be masked
            text = "".join(re.split(r"[\r\n]", text, maxsplit=1)[1:])
        return _last_lines(text.replace("\0", ""), lines)

    def close(self) -> None:
        self._file.close()

    def skip_to_end(self) -> None:
        self._move_to(self._size())
        self._reader.jump(self._read(0, _HEAD_BYTES), mid_record=False)

    def read_new(self, most_bytes: int, most_s: float) -> bool:
        """Where there is too much to read, the newest part is what matters."""
        deadline = time.monotonic() + most_s
        if self._read(self._offset - len(self._mark), len(self._mark)) != self._mark:
            self._start_again()
        size = self._size()
        if size <= self._offset:
            return False
        starts = self._blocks_to_read(size, most_bytes)
        if starts[0] > self._offset:
            self._jump_to(starts[0])
        for start in starts[:-2]:
            if time.monotonic() > deadline:
                self._jump_to(starts[-2])
                break
            self._reader.feed(self._read(start, _BLOCK_BYTES))
        for start in starts[-2:]:
            self._reader.feed(self._read(start, min(_BLOCK_BYTES, size - start)))
        self._move_to(size)
        return True

    def _jump_to(self, start: int) -> None:
        in_hole = self._read(start - 2, 2) == b"\0\0"
        self._reader.jump(self._read(0, _HEAD_BYTES), mid_record=not in_hole)

    def _blocks_to_read(self, size: int, most_bytes: int) -> Sequence[int]:
        blocks = range(self._offset, size, _BLOCK_BYTES)
        wanted = most_bytes // _BLOCK_BYTES
        if len(blocks) <= wanted or isinstance(self._reader, EventReader):
            return blocks[-wanted:]
        # The inside of a huge line, or of a hole, must not crowd out the lines before it.
        starts = [blocks[-1]]
        later_breaks = True  # the block after this one may end a line that starts here
        for start in reversed(blocks[-_MOST_SCANNED_BYTES // _BLOCK_BYTES : -1]):
            block = self._read(start, _BLOCK_BYTES)
            breaks = b"\n" in block or b"\r" in block
            if breaks or later_breaks or start == self._offset:
                starts.append(start)
                if len(starts) == wanted:
                    break
            later_breaks = breaks
        return starts[::-1]

    def _rotate(self) -> bool:
        """Move to a new file of the same name, once the writer has let go of the old one."""
        with suppress(OSError):
            if os.path.samestat(self._opened, self._path.stat()):
                return False
        try:
            named = self._name.stat()
            if os.path.samestat(self._opened, named) or not named.st_size:
                return False
            file = open_regular(self._name)
        except OSError:
            return False
        self._file.close()
        self._file, self._opened = file, os.fstat(file.fileno())
        self._start_again()
        return True

    def _start_again(self) -> None:
        self._move_to(0)
        self._reader.jump(b"", mid_record=False)

    def _move_to(self, offset: int) -> None:
        start = max(0, offset - _MARK_BYTES)
        self._offset, self._mark = offset, self._read(start, offset - start)

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _read(self, start: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, start)


def _last_lines(text: str, most: int) -> list[str]:
    shown: list[str] = []
    later_bar = None
    for row in reversed(text.split("\n")):
        draws = (clean(draw[:MOST_LINE_CHARS]).rstrip() for draw in reversed(row.split("\r")))
        if not (line := next(filter(None, draws), "")):
            continue
        bar = find_bar(line)
        # A nested bar takes a new line for each redraw.
        this_bar = bar and (bar.title, bar.total)
        if this_bar is None or this_bar != later_bar:
            shown.append(mask(line)[:_MOST_TAIL_CHARS])
            if len(shown) == most:
                break
        later_bar = this_bar
    return shown[::-1]
