"""A chart's time axis."""

import math
import time
from dataclasses import dataclass

from bot.charts.chart import Chart
from collectors.units import DAY, HOUR, MINUTE

_SPLIT_AFTER_S = 3 * HOUR
_SHORTEST_S = 30.0
_TICK_STEPS_S = (
    *(10, 20, 30),
    *(count * MINUTE for count in (1, 2, 5, 10, 15, 20, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 4, 7, 14, 28)),
)


@dataclass(frozen=True)
class Stretch:
    """A part of the axis, with a scale of its own."""

    start: float
    end: float
    most_ticks: int
    caption: str = ""

    def ticks(self) -> dict[float, str]:
        """Round local times, clear of the edges where a neighbour's labels are."""
        length_s = self.end - self.start
        least_s = length_s / self.most_ticks
        step_s = next((s for s in _TICK_STEPS_S if s >= least_s), math.ceil(least_s / DAY) * DAY)
        form = "%d %b" if step_s >= DAY else "%H:%M" if step_s >= MINUTE else "%H:%M:%S"
        form = "%a %Hh" if length_s > DAY > step_s else form
        margin_s = length_s * (0.08 if self.caption else 0.03)
        offset_s = time.localtime(self.end).tm_gmtoff
        first = math.ceil((self.start + margin_s + offset_s) / step_s)
        last = math.floor((self.end - margin_s + offset_s) / step_s)
        walls = (count * step_s for count in range(first, last + 1))
        return {wall - offset_s: time.strftime(form, time.gmtime(wall)) for wall in walls}


def stretches_of(chart: Chart) -> list[Stretch]:
    """On one scale, the last ten minutes of a three-day run would be too thin to see."""
    start = chart.spans[0].start if chart.spans else chart.end
    end = max(chart.end, chart.spans[-1].end if chart.spans else chart.end)
    if end - start <= _SPLIT_AFTER_S:
        length_s = max(end - start, _SHORTEST_S)
        most_ticks = 4 if length_s <= 3 * MINUTE else 6  # labels with seconds are wider
        return [Stretch(start, start + 1.02 * length_s, most_ticks)]
    return [
        Stretch(start, end - HOUR, 3, "earlier"),
        Stretch(end - HOUR, end + 0.03 * HOUR, 4, "last hour"),
    ]
