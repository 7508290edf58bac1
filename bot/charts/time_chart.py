"""The data of a report's chart: the GPU time of each use, period by period."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from bot.state.gpu_time import Mix, add_to
from collectors.common.units import DAY, HOUR

_MAX_BARS = 45
_BAR_LENGTHS = {HOUR: "hour", 6 * HOUR: "6 hours", DAY: "day", 7 * DAY: "week", 30 * DAY: "30 days"}


@dataclass(frozen=True)
class Bar:
    """One period's GPU time."""

    start: float
    gpu_s: Mix


@dataclass(frozen=True)
class TimeChart:
    """A report's GPU time, ready to be drawn."""

    title: str
    bar_s: float
    bar_name: str  # how long a bar is, in words
    bars: tuple[Bar, ...]  # oldest first. A period with no time has no bar


def time_chart(title: str, hours: Mapping[float, Mix]) -> TimeChart:
    """Group hours, given by their starts, into bars that begin at round local times."""
    first, last = min(hours), max(hours)
    fitting = (length for length in _BAR_LENGTHS if (last - first) / length < _MAX_BARS)
    bar_s = next(fitting, max(_BAR_LENGTHS))
    offset_s = time.localtime(last).tm_gmtoff // HOUR * HOUR
    bars: dict[float, Mix] = {}
    for start, gpu_s in sorted(hours.items()):
        add_to(bars.setdefault(start - (start + offset_s) % bar_s, {}), gpu_s)
    return TimeChart(title, bar_s, _BAR_LENGTHS[bar_s], tuple(Bar(*bar) for bar in bars.items()))
