"""A run's past, thinned to a fixed size, for charts.

It is a table of spans of time. The latest hour's are short. Each new one makes room for itself by
joining the two older neighbours that are shortest together, so the table covers the whole run.
"""

import math
import sys
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import CoreSchema, core_schema

_FINE_SPANS = 90
_COARSE_SPANS = 80
_FINE_S = 45.0
_YOUNG_SPANS = 60  # a young run's spans are shorter still, so that it has about this many
_GAP_WEIGHT = 10  # spans are joined across a gap only once it is too thin to see
_LEAST_PAUSE_S = 30.0
_LARGEST = 1e38  # that single precision holds
_MOST_STEPS = 2**63


class Span(NamedTuple):
    """Readings are means, and NaN where there was none. Between two spans, nobody was looking."""

    start: float
    end: float
    steps: float
    timed_s: float  # the part of the span for which `steps` is known
    bad_loss: float  # 1 if a loss was NaN or infinite
    loss: float
    util: float
    power_w: float


_WIDTH = len(Span._fields)
_START, _END, _STEPS, _TIMED = range(4)


class Floats:
    """Single-precision numbers, stored as little-endian base64."""

    __slots__ = ("values",)

    def __init__(self, values: Iterable[float] = ()) -> None:
        self.values = array("f", values)

    def __eq__(self, other: object) -> bool:
        """By their bytes, since NaN differs from itself."""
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
    table: Floats = field(default_factory=Floats)  # spans end to end, oldest first
    origin: float = 0.0  # the times below, and the table's, count from here
    noted_s: float = 0.0
    poll_s: float = 20.0  # learnt; a few of them without a note make a gap
    step: int | None = None
    loss: float | None = None
    moved_s: float = 0.0  # when `step` was first seen
    saw_move: bool = False  # whether that is also when it was reached
    stride_s: float | None = None  # how long the count usually stands still

    def note(
        self,
        time: float,
        *,
        step: int | None,
        loss: float | None,
        util: float | None,
        power_w: float | None,
    ) -> None:
        """Once a poll, with the latest values, whether or not they have changed."""
        values, patience_s = self.table.values, 3 * self.poll_s + 5
        since_s = time - self.origin - self.noted_s
        if values and -patience_s <= since_s <= 0:
            return
        if since_s < 0:
            self._forget_after(time - self.origin)
        if not values:
            self.origin, self.noted_s, self.moved_s, since_s = time, 0.0, 0.0, 0.0
        now_s, watched = time - self.origin, 0 < since_s <= patience_s
        if since_s > 0:
            self.poll_s = max(since_s, 0.8 * self.poll_s) if watched else 1.5 * self.poll_s

        moved = step is not None and step != self.step
        bad = loss is not None and not abs(loss) < _LARGEST
        # The last loss of a run that hangs is not a new reading at every poll.
        fresh = loss if not bad and (moved or loss != self.loss) else None
        start_s = self.noted_s if watched else now_s
        self._add((start_s, now_s, 0, 0, bad, _number(fresh), _number(util), _number(power_w)))
        if moved and step is not None:
            self._note_step(step, now_s, watched=watched)
        self.noted_s, self.loss = now_s, None if bad else loss

    def spans(self) -> Iterator[Span]:
        """Oldest first, in Unix seconds."""
        table = Floats(self.table.values)
        if self._is_paused:
            _spread(table, 0, self.moved_s, self.noted_s)
        for at in range(0, len(table.values), _WIDTH):
            start_s, end_s, *rest = table.values[at : at + _WIDTH]
            yield Span(self.origin + start_s, self.origin + end_s, *rest)

    @property
    def _is_paused(self) -> bool:
        """Until the next line of a sparse log is overdue, the speed is unknown and not zero."""
        if self.stride_s is None:
            return False
        return self.noted_s - self.moved_s > max(2 * self.stride_s, _LEAST_PAUSE_S)

    def _note_step(self, step: int, now_s: float, *, watched: bool) -> None:
        steps = 0 if self.step is None else step - self.step
        if watched and self.saw_move and 0 < steps < _MOST_STEPS:
            took_s = now_s - self.moved_s
            _spread(self.table, steps / took_s, self.moved_s, now_s)
            # One hang is not the run's new stride.
            self.stride_s = min(took_s, 2 * (self.stride_s or took_s))
        elif self._is_paused:
            _spread(self.table, 0, self.moved_s, self.noted_s)
        self.saw_move = watched and self.step is not None
        self.step, self.moved_s = step, now_s

    def _add(self, span: Sequence[float]) -> None:
        values, (start_s, end_s) = self.table.values, span[:2]
        # A span of no length follows a gap.
        if values and start_s < end_s:
            last = values[-_WIDTH:]
            fits = end_s - last[_START] <= min(_FINE_S, end_s / _YOUNG_SPANS)
            if fits or last[_START] == last[_END]:
                values[-_WIDTH:] = _joined(last, span).values
                return
        values.extend(span)
        if len(values) > (_FINE_SPANS + _COARSE_SPANS) * _WIDTH:
            self._thin()

    def _thin(self) -> None:
        values, stop = self.table.values, (_COARSE_SPANS + 1) * _WIDTH
        starts, ends = values[_START:stop:_WIDTH], values[_END:stop:_WIDTH]
        costs = [
            next_end - start + _GAP_WEIGHT * (next_start - end)
            for start, end, next_start, next_end in zip(
                starts, ends, starts[1:], ends[1:], strict=False
            )
        ]
        at = costs.index(min(costs)) * _WIDTH
        pair = values[at : at + 2 * _WIDTH]
        values[at : at + 2 * _WIDTH] = _joined(pair[:_WIDTH], pair[_WIDTH:]).values

    def _forget_after(self, time_s: float) -> None:
        """A node's clock was set back."""
        values = self.table.values
        while values and values[_END - _WIDTH] >= time_s:
            del values[-_WIDTH:]
        self.step, self.moved_s, self.noted_s = None, time_s, time_s


def _number(value: float | None) -> float:
    return value if value is not None and abs(value) < _LARGEST else math.nan


def _joined(first: Sequence[float], second: Sequence[float]) -> Floats:
    start, end, steps, timed_s, bad, *readings = first
    next_start, next_end, next_steps, next_timed_s, next_bad, *next_readings = second
    first_s, second_s = (end - start) or 1, (next_end - next_start) or 1
    share = second_s / (first_s + second_s)
    joined = [start, next_end, steps + next_steps, timed_s + next_timed_s, bad or next_bad]
    for old, new in zip(readings, next_readings, strict=True):
        mean = old + (new - old) * share
        joined.append(mean if not math.isnan(mean) else new if math.isnan(old) else old)
    return Floats(joined)


def _spread(table: Floats, steps_per_s: float, from_s: float, to_s: float) -> None:
    """Steps that are reported together were made over all the time since the last report."""
    values = table.values
    for at in range(len(values) - _WIDTH, -1, -_WIDTH):
        start_s = values[at + _START]
        seconds = min(to_s, values[at + _END]) - max(from_s, start_s)
        if seconds > 0:
            values[at + _STEPS] += steps_per_s * seconds
            values[at + _TIMED] += seconds
        if start_s <= from_s:
            return
