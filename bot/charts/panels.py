"""A chart's lines, and the range of values in which each is shown."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from bot.charts.chart import Chart
from bot.state.history import Span
from collectors.units import HOUR, MINUTE

Point = tuple[float, float]  # a time and a value; NaN breaks the line

_SPEED_UNITS = ((1.0, "steps/s"), (MINUTE, "steps/min"), (HOUR, "steps/h"))
_OUTLIER = 20  # times the median, as when a resumed run skips ahead
_WIDE_LOSSES = 30  # the ratio at which a linear scale hides all but the largest


@dataclass(frozen=True)
class Panel:
    title: str
    colour: str
    points: list[Point]
    top: float | None = None  # given if the scale starts at zero
    usual: float | None = None
    logarithmic: bool = False
    bad: Sequence[tuple[float, float]] = ()  # from when to when the value was not a number


def panels_of(chart: Chart) -> list[Panel]:
    """Those with something to show."""
    spans = chart.spans
    power = _levels(spans, lambda span: span.power_w)
    panels = (
        _speed(chart),
        _loss(spans),
        Panel("GPU utilisation, %", "#00875f", _levels(spans, lambda span: span.util), top=100),
        Panel("Power per GPU, W", "#b86e00", power, top=max([*_values(power), 1])),
    )
    return [panel for panel in panels if _values(panel.points) or panel.bad]


def _speed(chart: Chart) -> Panel:
    def rate(span: Span) -> float:
        is_rounding = span.timed_s <= min(0.5, (span.end - span.start) / 2)
        return math.nan if is_rounding else span.steps / span.timed_s

    points, usual = _levels(chart.spans, rate), chart.usual_steps_per_s
    moving = [value for value in _values(points) if value > 0]
    typical = usual or (median(moving) if moving else 1.0)
    top = max([typical, *(value for value in moving if value < _OUTLIER * typical)])
    scale, unit = next((u for u in _SPEED_UNITS if typical * u[0] >= 0.1), _SPEED_UNITS[-1])
    scaled = [(time, value * scale) for time, value in points]
    return Panel(f"Speed, {unit}", "#1264a3", scaled, top * scale, usual and usual * scale)


def _loss(spans: Sequence[Span]) -> Panel:
    """A log may give a loss only now and then, so the line goes on until a gap or a NaN."""
    points: list[Point] = []
    bad: list[tuple[float, float]] = []
    seen_until = -math.inf
    for span in spans:
        if span.start > seen_until:
            points.append((span.start, math.nan))
        if not math.isnan(span.loss):
            points.append(((span.start + span.end) / 2, span.loss))
        elif span.bad_loss:
            points.append((span.start, math.nan))
        if span.bad_loss:
            start = bad.pop()[0] if bad and bad[-1][1] >= span.start else span.start
            bad.append((start, span.end))
        seen_until = span.end
    losses = _values(points)
    wide = bool(losses) and 0 < _WIDE_LOSSES * min(losses) < max(losses)
    return Panel("Loss", "#7a3e9d", points, logarithmic=wide, bad=bad)


def _levels(spans: Sequence[Span], value_of: Callable[[Span], float]) -> list[Point]:
    """Each span's mean, level from its start to its end."""
    points: list[Point] = []
    for span in spans:
        if points and span.start > points[-1][0]:
            points.append((span.start, math.nan))
        points += [(span.start, value_of(span)), (span.end, value_of(span))]
    return points


def _values(points: Sequence[Point]) -> list[float]:
    return [value for _, value in points if math.isfinite(value)]
