"""A run's history for charts, downsampled to a fixed size.

The history is a table of spans of time. The spans of about the last hour are short. When the table
is full, each new span makes room by merging the two older neighbours that are shortest together.
The table therefore always covers the whole run.
"""

import math
import sys
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import CoreSchema, core_schema

_FINE_SPANS = 90  # the newest spans, which are never merged
_COARSE_SPANS = 80  # the older spans
_FINE_S = 45.0  # a new span grows to at most this length
_YOUNG_SPANS = 60  # a young run's spans are shorter still, so that it has about this many
_GAP_WEIGHT = 10.0  # delays merging across a gap until the gap is too narrow to see on a chart
_MIN_PAUSE_S = 30.0
_MAX_FLOAT32 = 1e38  # rounded down
_MAX_STEPS = 2**63


class Span(NamedTuple):
    """One period of a run's history. Readings are means, or NaN if there was no reading.

    A gap between two spans is a period in which the run was not watched.
    """

    start: float
    end: float
    steps: float
    timed_s: float  # the part of the span for which `steps` is known
    bad_loss: float  # 1 if a loss was NaN or infinite
    loss: float
    util: float
    power_w: float
    mem_util: float = math.nan


# The stored table has a fixed width, so `mem_util` is kept in a column beside it.
_WIDTH = Span._fields.index("mem_util")
_START, _END, _STEPS, _TIMED = range(4)  # offsets of the first four fields within a span


class Floats:
    """An array of single-precision numbers, stored as little-endian base64."""

    __slots__ = ("values",)

    def __init__(self, values: Iterable[float] = ()) -> None:
        self.values = array("f", values)

    def __eq__(self, other: object) -> bool:
        """Compare the bytes, because NaN is not equal to itself."""
        return isinstance(other, Floats) and self.values.tobytes() == other.values.tobytes()

    def _encode(self) -> str:
        values = self.values[:]
        if sys.byteorder == "big":
            values.byteswap()
        return b64encode(values).decode()

    @classmethod
    def _decode(cls, text: str) -> "Floats":
        values = array("f", b64decode(text, validate=True))
        if len(values) % _WIDTH:
            raise ValueError("the history is cut short")
        if sys.byteorder == "big":
            values.byteswap()
        return cls(values)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        return core_schema.no_info_after_validator_function(
            cls._decode,
            core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(cls._encode),
        )


@dataclass(slots=True)
class History:
    """A run's table of spans, and the state needed to extend it."""

    table: Floats = field(default_factory=Floats)  # spans end to end, oldest first
    origin: float = 0.0  # the Unix time from which the table and the times below count
    noted_s: float = 0.0  # the time of the latest sample
    poll_s: float = 20.0  # the learnt polling interval; about three missed polls make a gap
    step: int | None = None
    loss: float | None = None
    moved_s: float = 0.0  # when `step` was first seen
    saw_move: bool = False  # whether `moved_s` is also when the run reached that step
    stride_s: float | None = None  # the usual time between changes of the step count
    mem_utils: list[int] = field(default_factory=list)  # for each span: whole per cent, or -1

    def __post_init__(self) -> None:
        # A history that an earlier release stored has no memory utilisation.
        if len(self.mem_utils) != (spans := len(self.table.values) // _WIDTH):
            self.mem_utils = [-1] * spans

    def note(
        self,
        time: float,
        *,
        step: int | None,
        loss: float | None,
        util: float | None,
        power_w: float | None,
        mem_util: float | None = None,
    ) -> None:
        """Add a sample. Call this once per poll with the latest values, even if unchanged."""
        values, max_gap_s = self.table.values, 3 * self.poll_s + 5
        since_s = time - self.origin - self.noted_s
        if values and -max_gap_s <= since_s <= 0:
            return
        if since_s < 0:
            self._forget_after(time - self.origin)
        if not values:
            self.origin, self.noted_s, self.moved_s, since_s = time, 0.0, 0.0, 0.0
        now_s, watched = time - self.origin, 0 < since_s <= max_gap_s
        if since_s > 0:
            # A gap raises the estimate, so that a slow poller is eventually recognised.
            self.poll_s = max(since_s, 0.8 * self.poll_s) if watched else 1.5 * self.poll_s

        moved = step is not None and step != self.step
        bad = loss is not None and not abs(loss) < _MAX_FLOAT32
        # A hung run repeats its last loss at every poll, which must not count as a new reading.
        fresh = loss if not bad and (moved or loss != self.loss) else None
        start_s = self.noted_s if watched else now_s
        self._add((start_s, now_s, 0, 0, bad, *map(_or_nan, (fresh, util, power_w, mem_util))))
        if moved and step is not None:
            self._note_step(step, now_s, watched=watched)
        self.noted_s, self.loss = now_s, None if bad else loss

    def spans(self) -> Iterator[Span]:
        """Yield the spans, oldest first, with their times in Unix seconds."""
        table = Floats(self.table.values)
        if self._is_paused:
            _spread_steps(table, 0, self.moved_s, self.noted_s)
        for index in range(len(self.mem_utils)):
            start_s, end_s, *rest = self._row(table, index)
            yield Span(self.origin + start_s, self.origin + end_s, *rest)

    @property
    def _is_paused(self) -> bool:
        """Whether the next step is overdue. Until then, the speed is unknown rather than zero."""
        if self.stride_s is None:
            return False
        return self.noted_s - self.moved_s > max(2 * self.stride_s, _MIN_PAUSE_S)

    def _note_step(self, step: int, now_s: float, *, watched: bool) -> None:
        steps = 0 if self.step is None else step - self.step
        if watched and self.saw_move and 0 < steps < _MAX_STEPS:
            took_s = now_s - self.moved_s
            _spread_steps(self.table, steps / took_s, self.moved_s, now_s)
            # The stride at most doubles, so that one hang does not become the norm.
            self.stride_s = min(took_s, 2 * (self.stride_s or took_s))
        elif self._is_paused:
            _spread_steps(self.table, 0, self.moved_s, self.noted_s)
        self.saw_move = watched and self.step is not None
        self.step, self.moved_s = step, now_s

    def _add(self, span: Sequence[float]) -> None:
        """Merge a span into the newest span if it fits, and otherwise append it."""
        values, (start_s, end_s) = self.table.values, span[:2]
        # A span of zero length is the first after a gap, and is never merged backwards.
        if values and start_s < end_s:
            last_start_s = values[_START - _WIDTH]
            fits = end_s - last_start_s <= min(_FINE_S, end_s / _YOUNG_SPANS)
            if fits or last_start_s == values[_END - _WIDTH]:
                index = len(self.mem_utils) - 1
                self._replace(index, 1, _merged(self._row(self.table, index), span))
                return
        self._replace(len(self.mem_utils), 0, array("f", span))
        if len(values) > (_FINE_SPANS + _COARSE_SPANS) * _WIDTH:
            self._downsample()

    def _downsample(self) -> None:
        """Merge the two neighbouring coarse spans whose merging loses the least detail."""
        values, stop = self.table.values, (_COARSE_SPANS + 1) * _WIDTH
        starts, ends = values[_START:stop:_WIDTH].tolist(), values[_END:stop:_WIDTH].tolist()
        costs = [
            next_end - start + _GAP_WEIGHT * (next_start - end)
            for start, end, next_start, next_end in zip(
                starts, ends, starts[1:], ends[1:], strict=False
            )
        ]
        index = costs.index(min(costs))
        pair = self._row(self.table, index), self._row(self.table, index + 1)
        self._replace(index, 2, _merged(*pair))

    def _row(self, table: Floats, index: int) -> Sequence[float]:
        """Return one span's numbers, with its memory utilisation last."""
        row, mem_util = table.values[index * _WIDTH : (index + 1) * _WIDTH], self.mem_utils[index]
        row.append(math.nan if mem_util < 0 else mem_util)
        return row

    def _replace(self, index: int, count: int, span: "array[float]") -> None:
        """Put one span in place of `count` spans."""
        self.table.values[index * _WIDTH : (index + count) * _WIDTH] = span[:_WIDTH]
        mem_util = span[_WIDTH]
        self.mem_utils[index : index + count] = [round(mem_util) if 0 <= mem_util <= 100 else -1]

    def _forget_after(self, time_s: float) -> None:
        """Drop the spans that end at or after `time_s`, because the node's clock was set back."""
        values = self.table.values
        while values and values[_END - _WIDTH] >= time_s:
            del values[-_WIDTH:], self.mem_utils[-1]
        self.step, self.moved_s, self.noted_s = None, time_s, time_s


def _or_nan(value: float | None) -> float:
    """Return the value, or NaN if it is missing or does not fit single precision."""
    return value if value is not None and abs(value) < _MAX_FLOAT32 else math.nan


def _merged(first: Sequence[float], second: Sequence[float]) -> "array[float]":
    """Merge two neighbouring spans, weighting their readings by duration."""
    start, end, steps, timed_s, bad, *readings = first
    next_start, next_end, next_steps, next_timed_s, next_bad, *next_readings = second
    first_s, second_s = (end - start) or 1, (next_end - next_start) or 1
    share = second_s / (first_s + second_s)
    joined = [start, next_end, steps + next_steps, timed_s + next_timed_s, bad or next_bad]
    for old, new in zip(readings, next_readings, strict=True):
        mean = old + (new - old) * share
        if math.isnan(mean):  # use whichever reading exists
            mean = new if math.isnan(old) else old
        joined.append(mean)
    return array("f", joined)


def _spread_steps(table: Floats, steps_per_s: float, from_s: float, to_s: float) -> None:
    """Distribute steps over the spans between two reports, since they were made throughout."""
    values = table.values
    for at in range(len(values) - _WIDTH, -1, -_WIDTH):
        start_s = values[at + _START]
        seconds = min(to_s, values[at + _END]) - max(from_s, start_s)
        if seconds > 0:
            values[at + _STEPS] += steps_per_s * seconds
            values[at + _TIMED] += seconds
        if start_s <= from_s:
            return
