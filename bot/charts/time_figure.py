"""Draws a report's chart. Like `figure.py`, it is imported only by the drawing process."""

import time

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from bot.charts.time_chart import TimeChart
from bot.state.gpu_time import USE_NAMES, Mix, Use, add_to
from collectors.common.units import DAY, HOUR

_SIZE_IN = (6.0, 6.4)  # narrow, with large type, for a phone
_DPI = 160
_GREY = "#57606a"
_MAX_TICKS = 5
# From Okabe and Ito's palette, which people with any colour blindness can tell apart.
_COLOURS: dict[Use, str] = {
    "working": "#009e73",
    "starting_and_saving": "#56b4e9",
    "hung": "#d55e00",
    "held_idle": "#e69f00",
    "granted_unused": "#f0e442",
    "lost": "#cc79a7",
    "free": "#dde1e6",
    "out_of_service": "#24292f",
    "not_observed": "white",
}


def time_figure_of(chart: TimeChart) -> Figure:
    """Draw each use's total as a labelled bar, which is also the legend, above the time series."""
    matplotlib.rcdefaults()  # ignore any matplotlibrc in the working folder
    matplotlib.rcParams.update({"font.size": 12, "hatch.color": "#8c959f", "hatch.linewidth": 0.6})
    figure = Figure(figsize=_SIZE_IN, dpi=_DPI)
    figure.text(0.025, 0.95, chart.title, size=14, weight="bold")
    totals: Mix = {}
    for bar in chart.bars:
        add_to(totals, bar.gpu_s)
    _draw_totals(figure.add_axes((0.33, 0.53, 0.645, 0.39)), totals)
    _draw_series(figure.add_axes((0.12, 0.07, 0.84, 0.37)), chart)
    return figure


def _paint(axes: Axes, use: Use, first: int) -> None:
    """Colour the bars that have been added since the axes had `first` of them."""
    for patch in axes.patches[first:]:
        patch.set(facecolor=_COLOURS[use], linewidth=0)
        if use == "not_observed":
            patch.set_hatch("////")


def _draw_totals(axes: Axes, totals: Mix) -> None:
    whole_s = sum(totals.values())
    for row, use in enumerate(USE_NAMES):
        seconds = totals.get(use, 0)
        hours = seconds / HOUR
        bars = axes.barh(row, seconds, height=0.75)
        _paint(axes, use, row)
        label = f"{hours:,.{0 if hours >= 100 else 1}f} h, {seconds / whole_s:.0%}"
        axes.bar_label(bars, [label if seconds else "none"], padding=4, size=11, color=_GREY)
    axes.set_yticks(range(len(USE_NAMES)), list(USE_NAMES.values()))
    axes.set(xticks=[], xlim=(0, 1.6 * max(totals.values())), ylim=(len(USE_NAMES) - 0.5, -0.5))
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)


def _draw_series(axes: Axes, chart: TimeChart) -> None:
    starts = [bar.start for bar in chart.bars]
    bottoms = [0.0] * len(starts)
    for use in USE_NAMES:
        hours = [bar.gpu_s.get(use, 0) / HOUR for bar in chart.bars]
        first = len(axes.patches)
        axes.bar(starts, hours, 0.9 * chart.bar_s, bottoms, align="edge")
        _paint(axes, use, first)
        bottoms = [bottom + height for bottom, height in zip(bottoms, hours, strict=True)]
    axes.set_title(f"GPU-hours per {chart.bar_name}", loc="left", size=12, weight="bold")
    axes.set_xticks(*zip(*_ticks(chart), strict=True))
    axes.set(xlim=(starts[0], starts[-1] + chart.bar_s), ylim=(0, 1.03 * max(bottoms)))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    if max(bottoms) >= 1000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(labelsize=11, color=_GREY)
    axes.spines[["top", "right"]].set_visible(False)


def _ticks(chart: TimeChart) -> list[tuple[float, str]]:
    """Label a few bars' starts: with times if the bars are hours, and otherwise with dates."""
    first, last = chart.bars[0].start, chart.bars[-1].start
    starts = [first + n * chart.bar_s for n in range(round((last - first) / chart.bar_s) + 1)]
    layout = "%a %H:%M" if chart.bar_s == HOUR else "%d %b"
    if HOUR < chart.bar_s < DAY:
        starts = [start for start in starts if time.localtime(start + HOUR).tm_hour < 3] or starts
    chosen = starts[:: -(-len(starts) // _MAX_TICKS)]
    # An hour later, so that a change to or from summer time does not show the day before.
    shift_s = 0 if chart.bar_s == HOUR else HOUR
    return [(start, time.strftime(layout, time.localtime(start + shift_s))) for start in chosen]
