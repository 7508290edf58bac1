"""Measures how much a run writes to files, apart from its standard output and error.

Neither counter in /proc/PID/io gives that alone. `wchar` counts every `write`, also to pipes,
sockets and terminals. `write_bytes` counts the page cache that a process dirties, so one byte can
count as 2 MiB, and a file system that bypasses that accounting, such as tmpfs, counts as nothing.
The smaller of the two is used. Both include the children that the process has reaped.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from collectors.common.units import MIB
from collectors.host.processes import (
    ProcessId,
    Stat,
    is_open_for_writing,
    open_files,
    read_short_proc,
)

_COUNTERS = re.compile(rb"wchar: (\d+).*?\nwrite_bytes: (\d+)", re.DOTALL)
# Listing a process's open files is slow, so it is done only when this much is unaccounted for.
_MIN_UNACCOUNTED_BYTES = MIB
# To save two reads a sample, output is told from other writes only in steps of this size.
_OUTPUT_STEP_BYTES = 8192


class _Counters(NamedTuple):
    """What one process had written at one sample."""

    cpu_s: float
    sent: int  # `wchar`
    dirtied: int  # `write_bytes`
    output_offsets: tuple[int, int]  # of stdout and stderr; 0 for a pipe or a terminal
    file_offsets: dict[str, int]  # by path, as of the last time that its files were listed


class WriteMeter:
    """Turns the counters in /proc into the bytes written to files between two samples."""

    def __init__(self) -> None:
        self._runs: dict[str, dict[ProcessId, _Counters]] = {}
        self._runs_before = self._runs

    def begin_sample(self) -> None:
        """Start a new sample. Call this once before that sample's calls to `written_bytes`."""
        self._runs_before, self._runs = self._runs, {}

    def written_bytes(self, run: str, ranks: Sequence[Stat], helpers: Sequence[Stat]) -> int | None:
        """Return the bytes that the processes have written to files since the previous sample.

        The result is None at a run's first sample, and if its counters may not be read.
        """
        before = self._runs_before.get(run, {})
        now = self._runs[run] = {}
        printed = unaccounted = total_sent = total_dirtied = 0
        for stat in (*ranks, *helpers):
            earlier = before.get(stat.id)
            if (counters := _read_counters(stat, earlier)) is None:
                continue
            if earlier and counters.sent != earlier.sent:
                sent = counters.sent - earlier.sent
                own_output = min(sent, _output_growth(earlier, counters))
                printed += own_output
                missing = sent - own_output - (counters.dirtied - earlier.dirtied)
                if missing >= _MIN_UNACCOUNTED_BYTES:
                    counters = counters._replace(file_offsets=_file_offsets(stat.id.pid))
                    unaccounted += min(missing, _file_growth(earlier, counters))
            now[stat.id] = counters
            total_sent += counters.sent
            total_dirtied += counters.dirtied
        if not before or not now:
            return None
        # Totals are compared, because a process that has gone is now counted in its parent.
        for earlier in before.values():
            total_sent -= earlier.sent
            total_dirtied -= earlier.dirtied
        return max(0, min(total_sent - printed, total_dirtied + unaccounted))


def _read_counters(stat: Stat, earlier: _Counters | None) -> _Counters | None:
    """Read a process's counters. Where they cannot have changed by much, return `earlier`."""
    if earlier and stat.state == "S" and stat.cpu_s == earlier.cpu_s:
        return earlier
    pid = stat.id.pid
    if not (text := read_short_proc(pid, "io")):
        return earlier
    if not (found := _COUNTERS.search(text)):  # a sandbox's /proc may leave counters out
        return None
    sent, dirtied = int(found[1]), int(found[2])
    if earlier and sent // _OUTPUT_STEP_BYTES == earlier.sent // _OUTPUT_STEP_BYTES:
        return _Counters(stat.cpu_s, sent, dirtied, earlier.output_offsets, earlier.file_offsets)
    # A process that has dirtied nothing has printed nothing to a file that would count.
    outputs = (_offset(pid, 1), _offset(pid, 2)) if dirtied else (0, 0)
    return _Counters(stat.cpu_s, sent, dirtied, outputs, earlier.file_offsets if earlier else {})


def _offset(pid: int, fd: int) -> int:
    """Return a descriptor's position. Unlike `stat`, this never waits for a file server."""
    info = read_short_proc(pid, f"fdinfo/{fd}")
    return int(info.split(maxsplit=2)[1]) if info and info.startswith(b"pos:") else 0


def _output_growth(earlier: _Counters, later: _Counters) -> int:
    if earlier.output_offsets == later.output_offsets:
        return 0
    # After `2>&1`, both descriptors have the same position, which must count once.
    moves = set(zip(earlier.output_offsets, later.output_offsets, strict=True))
    return sum(max(0, end - start) for start, end in moves)


def _file_offsets(pid: int) -> dict[str, int]:
    return {
        target: _offset(pid, fd)
        for fd, target in open_files(pid).items()
        if fd > 2 and target.startswith("/") and is_open_for_writing(pid, fd)
    }


def _file_growth(earlier: _Counters, later: _Counters) -> int:
    offsets = later.file_offsets.items()
    return sum(max(0, offset - earlier.file_offsets.get(path, 0)) for path, offset in offsets)
