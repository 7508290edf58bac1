"""Following a growing file at the cost of its new bytes alone."""

import os
from io import FileIO

from collectors.logs.reader import LogReader

_MOST_BYTES_PER_POLL = 256 * 1024


class LogFollower:
    """Holds the file open, so that its last words can be read after its writer has gone."""

    def __init__(self, file: FileIO) -> None:
        self.reader = LogReader()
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

    def close(self) -> None:
        self._file.close()
