"""Divides a chart's time axis into segments, and chooses the ticks of each segment."""

import math
import time
from dataclasses import dataclass

from bot.charts.chart import Chart
from collectors.common.units import DAY, HOUR, MINUTE

_SPLIT_AFTER_S = 3 * HOUR
_MIN_LENGTH_S = 30.0
_TICK_STEPS_S = (
    10,
    20,
    30,
    *(count * MINUTE for count in (1, 2, 5, 10, 15, 20, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 4, 7, 14, 28)),
)


@dataclass(frozen=True)
class AxisSegment:
    """A part of the time axis that has its own scale. `start` and `end` are Unix seconds."""

    start: float
    end: float
    most_ticks: int  # the maximum number of ticks
    caption: str = ""  # set only if the axis has more than one segment

    def ticks(self) -> dict[float, str]:
        """Return the label for each tick, by Unix time. Ticks fall on round local times.

        No tick is close to an edge, where its label could overlap the next segment's labels.
        """
        length_s = self.end - self.start
        step_s = _tick_step_s(length_s / self.most_ticks)
        label_format = _label_format(step_s, length_s)
        margin_s = length_s * (0.08 if self.caption else 0.03)
        offset_s = time.localtime(self.end).tm_gmtoff
        first = math.ceil((self.start + margin_s + offset_s) / step_s)
        last = math.floor((self.end - margin_s + offset_s) / step_s)
        local_times = (count * step_s for count in range(first, last + 1))
        return {
            local - offset_s: time.strftime(label_format, time.gmtime(local))
            for local in local_times
        }


def _tick_step_s(min_step_s: float) -> float:
    """Return the smallest round interval that is at least `min_step_s`."""
    for step_s in _TICK_STEPS_S:
        if step_s >= min_step_s:
            return step_s
    return math.ceil(min_step_s / DAY) * DAY


def _label_format(step_s: float, length_s: float) -> str:
    if step_s >= DAY:
        return "%d %b"
    if length_s > DAY:
        return "%a %Hh"
    if step_s >= MINUTE:
        return "%H:%M"
    return "%H:%M:%S"


def segments_of(chart: Chart) -> list[AxisSegment]:
    """Return one segment for a short run. A long run gets a second segment for its last hour.

    On a single scale, the last ten minutes of a three-day run would be too narrow to see.
    """
    start = chart.spans[0].start if chart.spans else chart.end
    end = max(chart.end, chart.spans[-1].end if chart.spans else chart.end)
    if end - start <= _SPLIT_AFTER_S:
        length_s = max(end - start, _MIN_LENGTH_S)
        max_ticks = 4 if length_s <= 3 * MINUTE else 6  # labels with seconds are wider
        return [AxisSegment(start, start + 1.02 * length_s, max_ticks)]
    return [
        AxisSegment(start, end - HOUR, 3, "earlier"),
        AxisSegment(end - HOUR, end + 0.03 * HOUR, 4, "last hour"),
    ]
