"""The child process that draws: a pickled chart in, a PNG out."""

import math
import pickle
import sys
import time
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bot.cards import shorten
from bot.charts.chart import Chart
from bot.charts.panels import Panel, panels_of
from bot.charts.timescale import Stretch, stretches_of

# Narrow, with large type, since a phone shows it about 360 points wide.
_WIDTH_IN, _PANEL_IN, _HEAD_IN, _FOOT_IN, _DPI = 6.0, 1.4, 1.05, 0.9, 160
_MARGIN = 0.025
_RED, _GREY, _PALE = "#d1242f", "#57606a", "#e3e6ea"
_FEW_POINTS = 30


def figure_of(chart: Chart) -> Figure:
    matplotlib.rcdefaults()  # a matplotlibrc in the working folder is not meant for us
    matplotlib.rcParams.update({"font.size": 12, "text.parse_math": False})
    panels, stretches = panels_of(chart), stretches_of(chart)
    height_in = _HEAD_IN + _FOOT_IN + _PANEL_IN * len(panels)
    figure = Figure(figsize=(_WIDTH_IN, height_in), dpi=_DPI)
    label = f" ({shorten(chart.label, 24)})"
    _write(figure, height_in - 0.32, chart.name, label, size=14, weight="bold")
    _write(figure, height_in - 0.58, chart.about, colour=_GREY)
    _write(figure, 0.1, _footnote(chart, panels), size=10.5, colour=_GREY)
    if not panels:
        _write(figure, 0.75, "Nothing has been measured yet.")
        return figure
    layout = {"left": 0.12, "right": 1 - _MARGIN, "hspace": 0.36, "wspace": 0.04}
    layout |= {"top": 1 - _HEAD_IN / height_in, "bottom": _FOOT_IN / height_in}
    grid = figure.subplots(
        len(panels), len(stretches), sharey="row", squeeze=False, gridspec_kw=layout
    )
    for panel, row in zip(panels, grid, strict=True):
        row[0].set_title(panel.title, loc="left", size=12, color=panel.colour, weight="bold", pad=4)
        for stretch, axes in zip(stretches, row, strict=True):
            _plot(axes, panel)
            _mark(axes, chart, stretch)
            _frame(axes, stretch, labelled=panel is panels[-1])
        _scale(row[0], panel)
    for stretch, axes in zip(stretches, grid[0], strict=True):
        axes.set_title(stretch.caption, loc="right", size=10.5, color=_GREY, pad=4)
    _legend(figure, chart, panels, stretches[0].start)
    return figure


def _write(
    figure: Figure,
    height_in: float,
    text: str,
    ending: str = "",
    *,
    size: float = 12,
    weight: str = "normal",
    colour: str = "black",
) -> None:
    """One line, cut to fit before its `ending`. Letters that the font lacks become "?"."""
    line = figure.text(
        _MARGIN, height_in / figure.get_figheight(), "", size=size, weight=weight, color=colour
    )
    known = get_font(findfont(line.get_fontproperties())).get_charmap()
    for most in range(max(len(text), 1), 0, -2):
        line.set_text("".join(c if ord(c) in known else "?" for c in shorten(text, most) + ending))
        if line.get_window_extent().x1 <= (1 - _MARGIN) * figure.bbox.width:
            return


def _footnote(chart: Chart, panels: Sequence[Panel]) -> str:
    titles = " ".join(panel.title for panel in panels).lower()
    absent = [name for name in ("speed", "loss", "utilisation", "power") if name not in titles]
    until = time.strftime("To %a %d %b %H:%M %Z.", time.localtime(chart.end))
    return f"{until} Not seen: {', '.join(absent)}." if absent and panels else until


def _plot(axes: Axes, panel: Panel) -> None:
    times, values = zip(*panel.points, strict=True)
    # A line through one point is invisible.
    few = len({point for point in panel.points if math.isfinite(point[1])}) < _FEW_POINTS
    marker = "o" if few and (panel.top is None or times[0] == times[-1]) else ""
    axes.plot(times, values, color=panel.colour, linewidth=1.8, marker=marker, markersize=4)
    if panel.top is not None:
        axes.fill_between(times, values, color=panel.colour, alpha=0.12, linewidth=0)
    if panel.usual:
        axes.axhline(panel.usual, color="black", linestyle="--", linewidth=1)
    for start, end in panel.bad:
        axes.axvspan(start, end, color=_RED, alpha=0.25, linewidth=2)


def _mark(axes: Axes, chart: Chart, stretch: Stretch) -> None:
    for at in chart.checkpoints:
        if stretch.start <= at <= stretch.end:
            axes.axvline(at, color=_GREY, linestyle=":", linewidth=1.2, zorder=1)
    for at, _ in chart.alerts:
        if stretch.start <= at <= stretch.end:
            axes.axvline(at, color=_RED, linewidth=2)


def _frame(axes: Axes, stretch: Stretch, *, labelled: bool) -> None:
    ticks = stretch.ticks()
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlim(stretch.start, stretch.end)
    axes.tick_params(labelbottom=labelled, labelsize=11, left=False, color=_GREY)
    axes.grid(axis="y", color=_PALE)
    axes.set_axisbelow(True)
    for side in ("top", "right"):
        axes.spines[side].set_visible(False)


def _scale(axes: Axes, panel: Panel) -> None:
    if panel.logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=4))
        axes.yaxis.set_minor_locator(NullLocator())
    elif any(math.isfinite(value) for _, value in panel.points):
        axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
    else:
        axes.yaxis.set_major_locator(NullLocator())
    if panel.top is not None:
        axes.set_ylim(-0.05 * panel.top, 1.12 * panel.top)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))


def _short(value: float) -> str:
    if 1e4 <= abs(value) < 1e6:
        return f"{value / 1000:.3g}k"
    text = f"{value:.4g}" if abs(value) >= 0.001 or not value else f"{value:.1e}"
    return text.replace(".0e", "e").replace("e+0", "e").replace("e-0", "e-").replace("e+", "e")


def _legend(figure: Figure, chart: Chart, panels: Sequence[Panel], start: float) -> None:
    keys: dict[str, Line2D | Patch] = {}
    if rules := list(dict.fromkeys(rule for at, rule in chart.alerts if at >= start)):
        name = f"{rules[0]} alert" if len(rules) == 1 else "alerts"
        keys[name] = Line2D([], [], color=_RED, linewidth=2)
    if any(at >= start for at in chart.checkpoints):
        keys["checkpoint"] = Line2D([], [], color=_GREY, linestyle=":", linewidth=1.5)
    if any(panel.usual for panel in panels):
        keys["usual speed"] = Line2D([], [], color="black", linestyle="--", linewidth=1)
    if any(panel.bad for panel in panels):
        keys["NaN loss"] = Patch(color=_RED, alpha=0.25)
    if keys:
        figure.legend(
            list(keys.values()),
            list(keys),
            loc="lower left",
            bbox_to_anchor=(_MARGIN, 0.32 / figure.get_figheight()),
            ncols=len(keys),
            frameon=False,
            fontsize=10.5,
            borderpad=0,
            borderaxespad=0,
            handlelength=1.3,
            handletextpad=0.4,
            columnspacing=0.9,
        )


if __name__ == "__main__":
    figure_of(pickle.load(sys.stdin.buffer)).savefig(sys.stdout.buffer, format="png")
