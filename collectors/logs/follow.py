"""Following a growing file at the cost of its new bytes alone."""

import os
from collections.abc import Sequence
from contextlib import closing
from io import FileIO
from pathlib import Path
from typing import Protocol

from collectors.host.files import open_regular
from collectors.host.masking import mask
from collectors.logs.reader import LogReader
from collectors.logs.reading import Reading

_MOST_BYTES_PER_POLL = 256 * 1024


class Follower(Protocol):
    problems: list[str]

    def poll(self) -> bool: ...
    def reading(self, final: bool = False) -> Reading: ...
    def tail(self, lines: int) -> list[str]: ...
    def close(self) -> None: ...


def follow(
    path: Path,
    patterns: Sequence[str] = (),
    *,
    name: Path | None = None,
    skip_existing: bool = False,
) -> Follower:
    follower = LogFollower(open_regular(path))
    if skip_existing:
        follower.skip_to_end()
    return follower


def read_file(path: Path, patterns: Sequence[str] = ()) -> Reading:
    with closing(follow(path, patterns)) as follower:
        follower.poll()
        return follower.reading(final=True)


class LogFollower:
    """Holds the file open, so that its last words can be read after its writer has gone."""

    def __init__(self, file: FileIO) -> None:
        self.reader = LogReader()
        self.problems: list[str] = []
        self._file = file
        self._offset = 0

    def skip_to_end(self) -> None:
        self._offset = os.fstat(self._file.fileno()).st_size

    def poll(self) -> bool:
        """Read what is new, and say whether there was anything."""
        size = os.fstat(self._file.fileno()).st_size
        if size < self._offset:
            self._offset, self.reader = 0, LogReader()
        start = max(self._offset, size - _MOST_BYTES_PER_POLL)
        data = os.pread(self._file.fileno(), size - start, start)
        if start > self._offset:
            self.reader.feed(b"\n")
        self.reader.feed(data)
        self._offset = start + len(data)
        return bool(data)

    def reading(self, final: bool = False) -> Reading:
        return self.reader.reading(final)

    def tail(self, lines: int) -> list[str]:
        data = os.pread(self._file.fileno(), 8192, max(0, self._offset - 8192))
        return mask(data.decode(errors="replace")).splitlines()[-lines:]

    def close(self) -> None:
        self._file.close()
