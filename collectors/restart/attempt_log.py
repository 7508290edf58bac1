"""Reads the steps that a new attempt reports in a log, from the first. It needs the owner's rights.

A follower gives only the latest step. That cannot tell a resume from a fresh start which has caught
up, in one flush of a buffer or while no collector was running.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import FileIO

from collectors.host.files import open_regular
from collectors.logs.reader import LogReader
from collectors.logs.reading import Reading
from collectors.logs.tail import last_lines
from collectors.restart.records import LogMark

_PIECE = re.compile(rb"[\r\n]*+[^\r\n]++[\r\n]?|[\r\n]++")
# What Lightning, Hugging Face's Trainer, Megatron-LM and mmengine print once they have loaded one.
_LOADED = re.compile(
    rb"Restored all states from the checkpoint|Resuming training from checkpoint with epoch"
    rb"|successfully loaded checkpoint from|resumed epoch: "
)
_DIGEST_BYTES = 1024
_MAX_POLL_BYTES = 128 * 1024
_KEPT_BYTES = 2048
_KEPT_POINTS = 200  # of the first, and as many of the latest


@dataclass(frozen=True)
class Point:
    """One report of progress."""

    step: int | None
    total_steps: int | None
    within_epoch: bool
    epoch: float | None
    loss: float | None  # None unless one was printed at this point
    seen_at: float


def mark_end(path: str) -> LogMark:
    """Note where the log ends now. A log that cannot be read is taken to be empty."""
    with suppress(OSError), open_regular(path) as file:
        info = os.fstat(file.fileno())
        digest = _digest(file, info.st_size)
        return LogMark(path=path, inode=info.st_ino, size=info.st_size, digest=digest)
    return LogMark(path=path)


def _digest(file: FileIO, end: int) -> str:
    start = max(0, end - _DIGEST_BYTES)
    return hashlib.sha256(os.pread(file.fileno(), end - start, start)).hexdigest()


class AttemptLog:
    """The progress in one log after its mark."""

    def __init__(self, mark: LogMark, patterns: Sequence[str]) -> None:
        self.points: list[Point] = []
        self.is_behind = False  # the latest poll left some of the log unread
        self.has_loaded = False  # its framework says that it has loaded a checkpoint
        self._mark, self._patterns = mark, patterns  # the mark moves on with each read
        self._reader = LogReader(patterns)
        self._reading = Reading()
        self._last_bytes = b""

    def poll(self, now: float) -> None:
        """Read what is new. The file is opened each time, which makes NFS show its real size."""
        with suppress(OSError), open_regular(self._mark.path) as file:
            mark, info = self._mark, os.fstat(file.fileno())
            offset = mark.size
            if offset and (info.st_ino != mark.inode or _digest(file, offset) != mark.digest):
                offset = 0  # it has been truncated or replaced
                self._reader.jump(b"", mid_record=False)
            data = os.pread(file.fileno(), _MAX_POLL_BYTES, offset)
            end = offset + len(data)
            self.is_behind = end < info.st_size
            if end != mark.size or data:
                digest = _digest(file, end)
                self._mark = LogMark(path=mark.path, inode=info.st_ino, size=end, digest=digest)
            for piece in _PIECE.findall(data):
                self._take(piece, now)
            self.has_loaded |= bool(data and _LOADED.search(self._last_bytes + data))
            self._last_bytes = (self._last_bytes + data)[-_KEPT_BYTES:]
            del self.points[_KEPT_POINTS:-_KEPT_POINTS]

    @property
    def error(self) -> str | None:
        """The error that the attempt reported, with secrets masked."""
        fault = self._reader.reading(final=True).error
        return fault.text if fault else None

    @property
    def last_line(self) -> str | None:
        """The attempt's last line, with secrets masked."""
        text = self._last_bytes.decode(errors="replace")
        if len(self._last_bytes) == _KEPT_BYTES:  # a secret may have been cut off from its name
            text = text.partition("\n")[2]
        return next(iter(last_lines(text, 1)), None)

    def _take(self, piece: bytes, now: float) -> None:
        self._reader.feed(piece)
        before, reading = self._reading, self._reader.reading()
        self._reading = reading
        if not reading.shows_progress:
            return
        is_new_loss = repr(reading.loss) != repr(before.loss) or b"loss" in piece.lower()
        loss = reading.loss if is_new_loss else None
        if (reading.step, reading.total_steps, reading.epoch) != (
            (before.step, before.total_steps, before.epoch)
        ):
            position = reading.step, reading.total_steps, reading.within_epoch, reading.epoch
            self.points.append(Point(*position, loss, now))
        elif loss is not None and self.points:
            self.points[-1] = replace(self.points[-1], loss=loss)
