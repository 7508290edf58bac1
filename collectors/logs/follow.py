"""Follows a growing log or event file, reading only its new bytes at each poll."""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

from collectors.host.files import open_regular
from collectors.logs.reader import LogReader
from collectors.logs.reading import Reading
from collectors.logs.succession import Writer, end_of_run, start_of_run
from collectors.logs.tail import Excerpt, lines_of
from collectors.logs.tensorboard import EventReader

_BLOCK_BYTES = 16 * 1024
_HISTORY_BYTES = 256 * 1024  # how much of the existing content the first poll parses
_MAX_POLL_BYTES = 1024 * 1024
_MAX_POLL_S = 0.4
_MAX_ONE_SHOT_BYTES = 2 * 1024 * 1024  # for `read_file`
_MAX_ONE_SHOT_S = 10.0
_MAX_SCANNED_BYTES = 128 * 1024 * 1024  # how far back to search for line breaks
_HEAD_BYTES = 4096  # the start of a file, which holds its byte order mark and CSV header
_FINGERPRINT_BYTES = 256
_TAIL_BYTES = 256 * 1024
_KEPT_BYTES = 8 * 1024
_MAX_REMEMBERED_LOGS = 128

# For each log, by device and inode: the run for which it was last read, the offset reached, and the
# bytes before that. The next run's output cannot begin any earlier.
_latest_reads: dict[tuple[int, int], tuple[Writer, int, bytes]] = {}


class Follower(Protocol):
    """An open log or event file that is read as it grows."""

    problems: list[str]  # messages about user patterns that are not in use

    def poll(self) -> bool:
        """Read the new bytes, and return whether there were any."""

    def reading(self, final: bool = False) -> Reading:
        """Return the current reading. `final` means that the last line will not grow any more."""

    def tail(self, lines: int) -> list[str]:
        """Return the last lines for display: secrets masked, colours removed, each bar once."""

    def close(self) -> None: ...


def follow(
    path: Path,
    patterns: Sequence[str] = (),
    *,
    name: Path | None = None,
    skip_existing: bool = False,
    all_new: bool = False,
    writer: Writer | None = None,
    inherited: bool = False,
    start: int = 0,
) -> Follower:
    """Start following a log or an event file. Raises OSError if it cannot be opened.

    `path` may be /proc/PID/fd/1, with the file's ordinary path as `name`. What the file holds at
    the first poll is history: it gives progress, but no error, interruption or end. `all_new`
    treats that content as new, and `skip_existing` skips it.

    With a `writer`, the output of the runs that follow it in the log is left out. So is that of
    earlier runs, if the log is `inherited`: it is older than the run. What lies before the offset
    `start` is never read.
    """
    name = name or path
    if writer and "tfevents" not in name.name:
        follower: _FileFollower = _RunsFileFollower(path, name, patterns, writer, inherited)
    else:
        follower = _FileFollower(path, name, patterns)
    follower.history_is_read = all_new
    if skip_existing:
        follower.skip_to_end()
    elif start:
        follower.skip_to(start)
    return follower


def read_file(path: Path, patterns: Sequence[str] = ()) -> Reading:
    """Read a file once, including its errors and its end. Only the end of a huge file is read."""
    with closing(_FileFollower(path, path, patterns)) as follower:
        follower.read_new(_MAX_ONE_SHOT_BYTES, _MAX_ONE_SHOT_S)
        return follower.reading(final=True)


class _FileFollower:
    """The `Follower` of a file.

    It holds the file open, so that the last lines can be read after the writer has exited.
    """

    def __init__(self, path: Path, name: Path, patterns: Sequence[str]) -> None:
        self._reader = EventReader() if "tfevents" in name.name else LogReader(patterns)
        self.problems = self._reader.problems
        self._path, self._name = path, name
        self._file = open_regular(path)
        self._opened_stat = os.fstat(self._file.fileno())
        self._offset = 0
        # The bytes just before the offset. If they change, the file was rewritten.
        self._fingerprint = b""
        self.history_is_read = False

    def poll(self) -> bool:
        if not self.history_is_read:
            found = self.read_new(_HISTORY_BYTES, _MAX_POLL_S)
            self._reader.mark_history()
            self.history_is_read = True
            return found
        found = self.read_new(_MAX_POLL_BYTES, _MAX_POLL_S)
        return (self._rotate() and self.read_new(_MAX_POLL_BYTES, _MAX_POLL_S)) or found

    def reading(self, final: bool = False) -> Reading:
        return self._reader.reading(final)

    def tail(self, lines: int) -> list[str]:
        if isinstance(self._reader, EventReader) or lines <= 0:
            return []
        return lines_of(self._excerpt(0, self._size(), _TAIL_BYTES), lines)

    def _excerpt(self, first: int, end: int, max_bytes: int) -> Excerpt:
        # An even offset keeps UTF-16 characters aligned.
        start = max(first, (end - max_bytes) & ~1)
        return Excerpt(self._read(0, 2), self._read(start, max(0, end - start)), start > first)

    def close(self) -> None:
        self._file.close()

    def skip_to_end(self) -> None:
        self.skip_to(self._size())

    def skip_to(self, offset: int) -> None:
        if offset <= self._size():  # or else the file has been truncated since
            self._move_to(offset)
            self._reader.jump(self._read(0, _HEAD_BYTES), mid_record=False)

    def read_new(self, max_bytes: int, max_s: float) -> bool:
        """Parse the new bytes, and return whether there were any.

        If they exceed `max_bytes` or take longer than `max_s`, the older ones are skipped. The last
        two blocks are always parsed.
        """
        deadline = time.monotonic() + max_s
        if not self._still_has(self._fingerprint, before=self._offset):
            self._start_again()
        size = self._size()
        if size <= self._offset:
            return False
        starts = self._blocks_to_read(size, max_bytes)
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

    def _still_has(self, fingerprint: bytes, before: int) -> bool:
        return self._read(before - len(fingerprint), len(fingerprint)) == fingerprint

    def _jump_to(self, start: int) -> None:
        # Truncating a file under its writer leaves a hole of NULs. The text after a hole is treated
        # as the start of a line.
        in_hole = self._read(start - 2, 2) == b"\0\0"
        self._reader.jump(self._read(0, _HEAD_BYTES), mid_record=not in_hole)

    def _blocks_to_read(self, size: int, max_bytes: int) -> Sequence[int]:
        """Return the offsets of the newest unread blocks that fit in `max_bytes`, in order."""
        blocks = range(self._offset, size, _BLOCK_BYTES)
        wanted = max_bytes // _BLOCK_BYTES
        if len(blocks) <= wanted or isinstance(self._reader, EventReader):
            return blocks[-wanted:]
        # Blocks inside a huge line or a hole are left out, or they would use up `max_bytes` and
        # hide the lines before them.
        starts = [blocks[-1]]
        next_has_break = True  # the block after this one may end a line that starts here
        for start in reversed(blocks[-_MAX_SCANNED_BYTES // _BLOCK_BYTES : -1]):
            block = self._read(start, _BLOCK_BYTES)
            has_break = b"\n" in block or b"\r" in block
            if has_break or next_has_break or start == self._offset:
                starts.append(start)
                if len(starts) == wanted:
                    break
            next_has_break = has_break
        return starts[::-1]

    def _rotate(self) -> bool:
        """Switch to a new, non-empty file of the same name, and return whether that happened.

        The old file is kept while `path`, which may be the writer's descriptor, still leads to it.
        """
        with suppress(OSError):
            if os.path.samestat(self._opened_stat, self._path.stat()):
                return False
        try:
            named = self._name.stat()
            if os.path.samestat(self._opened_stat, named) or not named.st_size:
                return False
            file = open_regular(self._name)
        except OSError:
            return False
        self._file.close()
        self._file, self._opened_stat = file, os.fstat(file.fileno())
        self._start_again()
        return True

    def _start_again(self) -> None:
        self._move_to(0)
        self._reader.jump(b"", mid_record=False)

    def _move_to(self, offset: int) -> None:
        start = max(0, offset - _FINGERPRINT_BYTES)
        self._offset, self._fingerprint = offset, self._read(start, offset - start)

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _read(self, start: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, start)


class _RunsFileFollower(_FileFollower):
    """The `Follower` of one run's part of a text log that other runs may write too."""

    _reader: LogReader

    def __init__(
        self, path: Path, name: Path, patterns: Sequence[str], writer: Writer, inherited: bool
    ) -> None:
        super().__init__(path, name, patterns)
        self._patterns, self._writer, self._inherited = patterns, writer, inherited
        self._first = 0  # the offset at which the run's part begins
        self._kept = Excerpt()  # its last bytes, in case the next run truncates the log
        self._next_run_has_begun = False

    def poll(self) -> bool:
        if self._next_run_has_begun:
            return False
        if self._inherited and not self.history_is_read and not self._offset:
            self._skip_earlier_runs()
        if self.history_is_read and self._writer.has_exited():
            found = self._read_last_bytes()
        else:
            found = super().poll()
        if found:
            self._kept = self._excerpt(self._first, self._offset, _KEPT_BYTES)
            _latest_reads.pop(self._id, None)
            _latest_reads[self._id] = (self._writer, self._offset, self._fingerprint)
            if len(_latest_reads) > _MAX_REMEMBERED_LOGS:
                _latest_reads.pop(list(_latest_reads)[0], None)  # noqa: RUF015 (threads add to it)
        return found

    def tail(self, lines: int) -> list[str]:
        if lines <= 0:
            return []
        is_intact = self._still_has(self._fingerprint, before=self._offset)
        first, end = self._first if is_intact else 0, self._size()
        if self._writer.has_exited():
            if not is_intact:
                return lines_of(self._kept, lines)
            if self._next_run_has_begun:
                end = self._offset
        return lines_of(self._excerpt(first, end, _TAIL_BYTES), lines)

    def skip_to(self, offset: int) -> None:
        super().skip_to(offset)
        self._first = self._offset

    def _skip_earlier_runs(self) -> None:
        writer, earlier_end, fingerprint = _latest_reads.get(self._id, (self._writer, 0, b""))
        if not (writer.has_exited() and self._still_has(fingerprint, before=earlier_end)):
            earlier_end = 0
        history = self._excerpt(0, size := self._size(), _HISTORY_BYTES).data
        first = size - len(history)
        skipped = start_of_run(history, self._patterns, earlier_bytes=max(0, earlier_end - first))
        start = first + skipped if skipped else earlier_end
        if start:
            self._move_to(start)
            self._reader.jump(self._read(0, _HEAD_BYTES), mid_record=False)
            self._first = start

    def _read_last_bytes(self) -> bool:
        """Read what the run wrote before it exited, and return whether there was any."""
        if not self._still_has(self._fingerprint, before=self._offset):
            self._next_run_has_begun = True  # it has truncated the log
            return False
        has_successor, size = self._writer.has_successor(), self._size()
        if size - self._offset > _HISTORY_BYTES:  # too much to weigh line by line
            return self.read_new(_MAX_POLL_BYTES, _MAX_POLL_S)
        data = self._read(self._offset, size - self._offset)
        head = self._read(0, _HEAD_BYTES)
        length = end_of_run(self._reader, data, has_successor=has_successor, head=head)
        self._reader.feed(data[:length])
        self._move_to(self._offset + length)
        self._next_run_has_begun = length < len(data)
        # A new file of the same name is this run's rotated log, unless the next run made it.
        if not (has_successor or self._next_run_has_begun) and self._rotate():
            return self._read_last_bytes() or length > 0
        return length > 0

    @property
    def _id(self) -> tuple[int, int]:
        return self._opened_stat.st_dev, self._opened_stat.st_ino

    def _start_again(self) -> None:
        super()._start_again()
        self._first = 0
