"""Computes a chart's panels: the points of each line, and the range of its y-axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from bot.charts.chart import Chart
from bot.state.history import Span
from collectors.common.units import HOUR, MINUTE

Point = tuple[float, float]  # a time and a value; NaN breaks the line

# The speed is shown in the first of these units in which its typical value is at least 0.1.
_SPEED_UNITS = ((1.0, "steps/s"), (MINUTE, "steps/min"), (HOUR, "steps/h"))
# A speed this many times the typical speed does not raise the top of the axis. Such a spike occurs
# when a resumed run skips ahead.
_OUTLIER_RATIO = 20
# Above this ratio of largest to smallest loss, a linear scale would hide all but the largest.
_LOG_SCALE_RATIO = 30


@dataclass(frozen=True)
class Panel:
    """One row of a chart, which plots one quantity over time."""

    title: str
    colour: str
    points: list[Point]
    top: float | None = None  # if set, the y-axis covers zero to this value
    usual: float | None = None  # the run's usual value, drawn as a dashed line
    logarithmic: bool = False
    bad: Sequence[tuple[float, float]] = ()  # the time ranges with a NaN or infinite loss
    mem_utils: Sequence[Point] = ()  # a second line, in the utilisation panel


def panels_of(chart: Chart) -> list[Panel]:
    """Return the panels for speed, loss, utilisation and power, except those that have no data."""
    spans = chart.spans
    power = _levels(spans, lambda span: span.power_w)
    panels = (
        _speed(chart),
        _loss(spans),
        _utilisation(spans),
        Panel("Power per GPU, W", "#b86e00", power, top=max([*_finite_values(power), 1])),
    )
    return [panel for panel in panels if _finite_values(panel.points) or panel.bad]


def _utilisation(spans: Sequence[Span]) -> Panel:
    """Return the panel that shows a hung collective: full utilisation with no memory traffic."""
    utils = _levels(spans, lambda span: span.util)
    mem_utils = _levels(spans, lambda span: span.mem_util)
    known = mem_utils if _finite_values(mem_utils) else ()
    return Panel("GPU utilisation, %", "#00875f", utils, top=100, mem_utils=known)


def _speed(chart: Chart) -> Panel:
    def rate(span: Span) -> float:
        # So short a timed part is only rounding error, and means that the speed is unknown.
        if span.timed_s <= min(0.5, (span.end - span.start) / 2):
            return math.nan
        return span.steps / span.timed_s

    points, usual = _levels(chart.spans, rate), chart.usual_steps_per_s
    moving = [value for value in _finite_values(points) if value > 0]
    typical = usual or (median(moving) if moving else 1.0)
    top = max([typical, *(value for value in moving if value < _OUTLIER_RATIO * typical)])
    scale, unit = _speed_unit(typical)
    scaled = [(time, value * scale) for time, value in points]
    scaled_usual = None if usual is None else usual * scale
    return Panel(f"Speed, {unit}", "#1264a3", scaled, top=top * scale, usual=scaled_usual)


def _speed_unit(steps_per_s: float) -> tuple[float, str]:
    """Return the unit in which to show this speed, as a factor and a name."""
    for scale, unit in _SPEED_UNITS:
        if steps_per_s * scale >= 0.1:
            return scale, unit
    return _SPEED_UNITS[-1]


def _loss(spans: Sequence[Span]) -> Panel:
    """Return the loss panel.

    Many logs print the loss rarely, so the line continues across spans that have no loss. It
    breaks only at a gap in watched time, or where the run reported a NaN or infinite loss.
    """
    points: list[Point] = []
    bad: list[tuple[float, float]] = []
    previous_end = -math.inf
    for span in spans:
        if span.start > previous_end:
            points.append((span.start, math.nan))
        if not math.isnan(span.loss):
            points.append(((span.start + span.end) / 2, span.loss))
        elif span.bad_loss:
            points.append((span.start, math.nan))
        if span.bad_loss:
            start = span.start
            if bad and bad[-1][1] >= span.start:  # merge with the previous range
                start, _ = bad.pop()
            bad.append((start, span.end))
        previous_end = span.end
    losses = _finite_values(points)
    logarithmic = bool(losses) and 0 < _LOG_SCALE_RATIO * min(losses) < max(losses)
    return Panel("Loss", "#7a3e9d", points, logarithmic=logarithmic, bad=bad)


def _levels(spans: Sequence[Span], value_of: Callable[[Span], float]) -> list[Point]:
    """Return points that draw each span's value as a level segment, with a break at each gap."""
    points: list[Point] = []
    for span in spans:
        if points and span.start > points[-1][0]:
            points.append((span.start, math.nan))
        points += [(span.start, value_of(span)), (span.end, value_of(span))]
    return points


def _finite_values(points: Sequence[Point]) -> list[float]:
    return [value for _, value in points if math.isfinite(value)]
