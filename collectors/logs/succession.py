"""Finds where one run's output ends and the next one's begins, in a log that they share.

A shell loop over seeds starts each run as the previous one exits, and a poll can bring lines of
both. Nothing marks the place, so it is inferred from what the lines say.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from collectors.logs.bars import find_bar
from collectors.logs.reader import LogReader
from collectors.logs.reading import Reading

_LINE = re.compile(rb"[^\r\n]*[\r\n]+|[^\r\n]+")
_NUMBERS = re.compile(rb"\d+")


class Writer(Protocol):
    """The run that writes a log."""

    def has_exited(self) -> bool: ...

    def has_successor(self) -> bool:
        """Whether whatever started the run has gone on to another program, which is still alive."""


def end_of_run(reader: LogReader, data: bytes, *, has_successor: bool, head: bytes = b"") -> int:
    """Return how many bytes of `data`, which `reader` has yet to read, an exited run wrote.

    `head` is the start of the log. Once training is over, a line like its first opens the next run.
    """
    probe = copy.deepcopy(reader)
    opening = _shape(next(_lines(head), (0, b""))[1])
    before = probe.reading()
    for offset, line in _lines(data):
        probe.feed(line)
        after = probe.reading()
        moved = (after.step, after.epoch) != (before.step, before.epoch)
        if _began_again(before, after) and (has_successor or _has_ended(before, line)):
            return offset
        if has_successor and moved and (before.error or before.interrupted):
            return offset  # the next run has resumed from a checkpoint
        if _is_over(before) and not moved:
            is_announced = has_successor and after.more_to_come and not before.more_to_come
            if is_announced or (opening and _shape(line) == opening):
                return offset
        before = after
    return len(data)


def start_of_run(data: bytes, patterns: Sequence[str], earlier_bytes: int = 0) -> int:
    """Return where a live run's output begins in `data`, which may hold earlier runs' too.

    The first `earlier_bytes` are known to be an earlier run's.
    """
    reader, before = LogReader(patterns), Reading()
    start = last_report_end = 0
    for offset, line in _lines(data):
        reader.feed(line)
        if _began_again(before, after := reader.reading()):
            reader, start = LogReader(patterns), offset
            reader.feed(line)
            after = reader.reading()
        if _report(after) != _report(before):
            last_report_end = offset + len(line)
        before = after
    if start < earlier_bytes or _is_over(replace(before, more_to_come=False)):
        return max(last_report_end, earlier_bytes)  # the count has yet to begin again
    return start


def _report(reading: Reading) -> tuple[object, ...]:
    ending = reading.error, reading.interrupted
    return reading.step, reading.epoch, reading.loss, reading.metrics, *ending


def _lines(data: bytes) -> Iterator[tuple[int, bytes]]:
    return ((match.start(), match[0]) for match in _LINE.finditer(data))


def _shape(line: bytes) -> bytes:
    return _NUMBERS.sub(b"0", line.strip())


def _is_over(reading: Reading) -> bool:
    at_total = reading.step and reading.step == reading.total_steps and not reading.within_epoch
    done = reading.finished or (at_total and not reading.more_to_come)
    return bool(done or reading.error or reading.interrupted)


def _has_ended(reading: Reading, next_line: bytes) -> bool:
    """As `_is_over`, except that a full bar which begins again may only be the next epoch's."""
    is_bar = find_bar(next_line.decode(errors="replace")) is not None
    return bool(reading.error or reading.interrupted) if is_bar else _is_over(reading)


def _began_again(before: Reading, after: Reading) -> bool:
    """Whether the count went back, other than as a count of steps does at each epoch."""
    if before.epoch is not None and after.epoch is not None and after.epoch != before.epoch:
        return after.epoch < before.epoch
    if before.step is None or after.step is None or after.step >= before.step:
        return False
    return not before.within_epoch or before.epoch is not None
