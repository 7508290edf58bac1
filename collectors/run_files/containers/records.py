"""Reads a run's output from a container runtime's log, across rotations."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from io import FileIO
from typing import NamedTuple

from collectors.host.processes import read_proc
from collectors.logs.relayed import History
from collectors.logs.succession import start_of_run
from collectors.run_files.containers.find import ContainerLog
from collectors.run_files.writers import RunWriter

_MAX_READ_BYTES = 1024 * 1024  # in one poll; older records are skipped
_LAST_OUTPUT_BYTES = 128 * 1024
_CLOCK_SLACK_S = 0.02  # a process's start is known to the nearest tick
# Docker and containerd hold a line back until it ends or fills 16 KiB. conmon does not.
_HELD_BYTES = 16 * 1024
_MIN_BAR_BYTES = 32
# `2026-01-31T09:15:02.17Z stderr F text`. `P` marks a part of a line.
_CRI_RECORD = re.compile(rb"(\d\S{10,40}) (stdout|stderr) ([FP])\S* ?(.*)", re.DOTALL)
_HELD_BARS = (
    "Its container's runtime holds back a progress bar until 16 KiB have been printed, so its step "
    "lags. Have it print a whole line for each report."
)


class _Record(NamedTuple):
    """One entry of a runtime's log."""

    time: str
    stream: str
    text: bytes  # ends in a newline, unless it is only a part of a line


class ContainerRelay:
    """The `Relay` of a container's log. It holds the file open, as the runtime may remove it."""

    def __init__(self, log: ContainerLog, writer: RunWriter) -> None:
        self.problems: list[str] = []
        self.unseen_work = 0
        self.has_others_text = False
        self._log, self._writer = log, writer
        self._file = log.open()
        self._offset = 0
        self._cut_off: dict[str, bytes] = {}  # by stream: a line's start, whose rest is held back
        self._redraws_left = 0  # how many more redraws of a bar the runtime could be holding
        self._written_bytes: int | None = None

    def history(self) -> History:
        data = self._new_lines()
        if self._log.is_plain:
            return History(data[start_of_run(data, ()) :])
        since = time.time() - self._writer.run.root.age_s - _CLOCK_SLACK_S
        records = (record for record in _records(data) if _seconds(record.time) >= since)
        return History(b"".join(map(self._text_of, records)))

    def read(self, *, exited: bool) -> bytes:
        # The new file is opened first, so that the old one has stopped growing when it is read.
        rotated = self._open_if_rotated()
        data = self._new_lines()
        if rotated:
            self._file.close()
            self._file, self._offset = rotated, 0
            data += self._new_lines()
        if self._log.is_plain:
            return data
        if self._redraws_left:
            self._note_held_redraws(log_has_grown=bool(data))
        return b"".join(map(self._text_of, _records(data)))

    def close(self) -> None:
        self._file.close()

    def _new_lines(self) -> bytes:
        size = os.fstat(self._file.fileno()).st_size
        if size < self._offset:  # truncated
            self._offset = 0
        start = max(self._offset, size - _MAX_READ_BYTES)
        data = os.pread(self._file.fileno(), size - start, start)
        first = data.find(b"\n") + 1 if start > self._offset else 0
        # A record without its newline is still being written.
        end = len(data) if self._log.is_plain else data.rfind(b"\n") + 1
        self._offset = start + end
        return data[first:end]

    def _open_if_rotated(self) -> FileIO | None:
        with suppress(OSError):
            file = self._log.open()
            if not os.path.sameopenfile(file.fileno(), self._file.fileno()):
                return file
            file.close()
        return None

    def _text_of(self, record: _Record) -> bytes:
        text = self._cut_off.pop(record.stream, b"") + record.text
        is_full = len(record.text) >= _HELD_BYTES - _MIN_BAR_BYTES
        if text.count(b"\r") > 1:
            self._redraws_left = _HELD_BYTES // _MIN_BAR_BYTES
            if is_full and not self.problems:
                self.problems = [_HELD_BARS]
        if is_full and not text.endswith(b"\n") and b"\r" in record.text:
            # The last bar is cut anywhere, and the other stream's next line must not complete it.
            text, _, self._cut_off[record.stream] = text.rpartition(b"\r")
            return text + b"\r"
        return text

    def _note_held_redraws(self, *, log_has_grown: bool) -> None:
        """Count it as work if a run that draws bars has written what its log does not show."""
        run = self._writer.run
        counters = read_proc((run.ranks[0] if run.ranks else run.root).pid, "io") or ""
        found = re.search(r"wchar: (\d+)", counters)
        before, self._written_bytes = self._written_bytes, int(found[1]) if found else None
        if log_has_grown or before is None or self._written_bytes is None:
            return
        if self._written_bytes - before >= _MIN_BAR_BYTES:
            self.unseen_work += 1
            self._redraws_left -= 1


def last_output(log: ContainerLog) -> bytes:
    """Return the end of what a container has printed. Raises OSError."""
    with log.open() as file:
        start = max(0, os.fstat(file.fileno()).st_size - _LAST_OUTPUT_BYTES)
        data = os.pread(file.fileno(), _LAST_OUTPUT_BYTES, start)
    return b"".join(record.text for record in _records(data))


def _records(data: bytes) -> Iterator[_Record]:
    """Yield the records in Docker's or Kubernetes's format. Any other line is left out."""
    for line in data.split(b"\n"):
        if cri := _CRI_RECORD.fullmatch(line):
            text = cri[4] + (b"\n" if cri[3] == b"F" else b"")
            yield _Record(cri[1].decode(errors="replace"), cri[2].decode(), text)
        elif line.startswith(b"{"):
            with suppress(ValueError, LookupError, AttributeError, RecursionError):
                entry = json.loads(line)
                text = entry["log"].encode(errors="replace")
                yield _Record(str(entry["time"]), str(entry.get("stream")), text)


def _seconds(timestamp: str) -> float:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(timestamp).timestamp()
    return 0.0
