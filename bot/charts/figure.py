"""The drawing process, which reads a pickled chart on stdin and writes a PNG to stdout."""

import math
import pickle
import sys
import time
from collections import Counter
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bot.charts.chart import Chart, GpuBar, Suspect
from bot.charts.panels import Panel, panels_of
from bot.charts.time_figure import time_figure_of
from bot.charts.timescale import AxisSegment, segments_of
from bot.text.cards import shorten
from collectors.common.units import plural

# Sizes are in inches. The figure is narrow and its type is large, because a phone shows the image
# about 360 points wide.
_WIDTH_IN = 6.0
_PANEL_IN = 1.4  # the height of each panel
_HEADER_IN = 1.05
_FOOTER_IN = 0.9
_SUSPECT_IN = 0.3  # the line that names the suspect
_GPUS_IN = 1.3  # the bars below it
_DPI = 160
_MARGIN = 0.025  # as a fraction of the width
_RED = "#d1242f"
_NAVY = "#1b2a6b"
_GREY = "#57606a"
_LIGHT_GREY = "#e3e6ea"
_BAR_GREY = "#b4bcc6"
_FEW_POINTS = 30  # a line with fewer points may also get markers
_MAX_NUMBERED_GPUS = 16
_MAX_NAMED_NODES = 4


def figure_of(chart: Chart) -> Figure:
    """Lay out the chart with a row for each panel and a column for each time-axis segment."""
    matplotlib.rcdefaults()  # ignore any matplotlibrc in the working folder
    matplotlib.rcParams.update({"font.size": 12, "text.parse_math": False})
    panels, segments = panels_of(chart), segments_of(chart)
    header_in = _HEADER_IN
    if chart.suspect:
        header_in += _SUSPECT_IN + (_GPUS_IN if chart.suspect.gpus else 0)
    height_in = header_in + _FOOTER_IN + _PANEL_IN * len(panels)
    figure = Figure(figsize=(_WIDTH_IN, height_in), dpi=_DPI)
    label = f" ({shorten(chart.label, 24)})"
    _write_line(figure, height_in - 0.32, chart.name, label, size=14, weight="bold")
    _write_line(figure, height_in - 0.58, chart.about, colour=_GREY)
    _write_line(figure, 0.1, _footnote(chart, panels), size=10.5, colour=_GREY)
    if chart.suspect:
        _mark_suspect(figure, chart.suspect, height_in - 0.9)
    if not panels:
        _write_line(figure, 0.75, "Nothing has been measured yet.")
        return figure
    layout = {"left": 0.12, "right": 1 - _MARGIN, "hspace": 0.36, "wspace": 0.04}
    layout |= {"top": 1 - header_in / height_in, "bottom": _FOOTER_IN / height_in}
    grid = figure.subplots(
        len(panels), len(segments), sharey="row", squeeze=False, gridspec_kw=layout
    )
    for panel, row in zip(panels, grid, strict=True):
        row[0].set_title(panel.title, loc="left", size=12, color=panel.colour, weight="bold", pad=4)
        for segment, axes in zip(segments, row, strict=True):
            _plot(axes, panel)
            _mark_events(axes, chart, segment)
            _style_axes(axes, segment, labelled=panel is panels[-1])
        _set_y_scale(row[0], panel)
        if panel.mem_utils and panel is not panels[0]:  # the top right corner holds a caption
            row[-1].set_title("memory utilisation", loc="right", size=10.5, color=_NAVY, pad=4)
    for segment, axes in zip(segments, grid[0], strict=True):
        axes.set_title(segment.caption, loc="right", size=10.5, color=_GREY, pad=4)
    _add_legend(figure, chart, panels, segments[0].start)
    return figure


def _write_line(
    figure: Figure,
    height_in: float,
    text: str,
    ending: str = "",
    *,
    size: float = 12,
    weight: str = "normal",
    colour: str = "black",
) -> None:
    """Write one line, `height_in` inches above the bottom of the figure.

    `text` is shortened until it fits together with `ending`. Characters that the font lacks are
    shown as "?".
    """
    line = figure.text(
        _MARGIN, height_in / figure.get_figheight(), "", size=size, weight=weight, color=colour
    )
    charmap = get_font(findfont(line.get_fontproperties())).get_charmap()
    for max_chars in range(max(len(text), 1), 0, -2):
        candidate = shorten(text, max_chars) + ending
        line.set_text("".join(char if ord(char) in charmap else "?" for char in candidate))
        if line.get_window_extent().x1 <= (1 - _MARGIN) * figure.bbox.width:
            return


def _mark_suspect(figure: Figure, suspect: Suspect, height_in: float) -> None:
    """Name the suspect at this height. Below, draw a bar for each GPU, and point to its own."""
    _write_line(figure, height_in, f"Suspect: {suspect.name}", size=13, weight="bold", colour=_RED)
    if not (gpus := suspect.gpus):
        return
    _write_line(figure, height_in - 0.25, "Each GPU's utilisation now, %", size=10.5, colour=_GREY)
    bottom, height = (inches / figure.get_figheight() for inches in (height_in - 1.05, 0.75))
    axes = figure.add_axes((0.12, bottom, 0.88 - _MARGIN, height))
    utils = [gpu.util or 0 for gpu in gpus]
    if len(gpus) > _MAX_NUMBERED_GPUS:  # separate bars would be too thin to see
        axes.stairs(utils, [n - 0.5 for n in range(len(gpus) + 1)], fill=True, color=_BAR_GREY)
    else:
        axes.bar(range(len(gpus)), utils, color=_BAR_GREY)
    for position, gpu in enumerate(gpus):
        if gpu.is_suspect:
            # The outline shows the GPU even if it is idle, or is one of thousands.
            axes.bar(position, 100, fill=False, edgecolor=_RED, linewidth=2, clip_on=False)
            axes.bar(position, utils[position], color=_RED)
            axes.plot(position, 124, marker="v", markersize=10, color=_RED, clip_on=False)
    axes.set(xlim=(-0.5, len(gpus) - 0.5), ylim=(0, 135), yticks=[0, 100])
    _label_gpus(axes, gpus)
    axes.tick_params(which="both", length=0, labelsize=10.5)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _label_gpus(axes: Axes, gpus: Sequence[GpuBar]) -> None:
    """Number the bars and name their nodes, as far as there is room."""
    nodes = Counter(gpu.node for gpu in gpus)
    if len(gpus) > _MAX_NUMBERED_GPUS or len(nodes) > _MAX_NAMED_NODES:
        axes.set_xticks([])
        axes.set_xlabel(f"{len(gpus):,} GPUs on {plural(len(nodes), 'node')}", size=10.5)
        return
    axes.set_xticks(range(len(gpus)), [str(gpu.index) for gpu in gpus])
    start = 0
    for node, count in nodes.items():
        name = shorten(node, max(3, 44 * count // len(gpus)))
        middle = (start + (count - 1) / 2, 0)
        axes.annotate(name, middle, (0, -26), textcoords="offset points", ha="center", size=10.5)
        start += count


def _footnote(chart: Chart, panels: Sequence[Panel]) -> str:
    """Return the line that gives the chart's end time and names the panels that have no data."""
    titles = " ".join(panel.title for panel in panels).lower()
    absent = [name for name in ("speed", "loss", "utilisation", "power") if name not in titles]
    until = time.strftime("To %a %d %b %H:%M %Z.", time.localtime(chart.end))
    return f"{until} Not seen: {', '.join(absent)}." if absent and panels else until


def _plot(axes: Axes, panel: Panel) -> None:
    times, values = zip(*panel.points, strict=True)
    # A line through a single point is invisible, so sparse points get markers. A panel with a
    # `top` shows level segments, which need a marker only if they span no time.
    is_sparse = len({point for point in panel.points if math.isfinite(point[1])}) < _FEW_POINTS
    needs_markers = is_sparse and (panel.top is None or times[0] == times[-1])
    marker = "o" if needs_markers else ""
    axes.plot(times, values, color=panel.colour, linewidth=1.8, marker=marker, markersize=4)
    if panel.top is not None:
        axes.fill_between(times, values, color=panel.colour, alpha=0.12, linewidth=0)
    if panel.mem_utils:
        axes.plot(*zip(*panel.mem_utils, strict=True), color=_NAVY, linewidth=1.4)
    if panel.usual:
        axes.axhline(panel.usual, color="black", linestyle="--", linewidth=1)
    for start, end in panel.bad:
        axes.axvspan(start, end, color=_RED, alpha=0.25, linewidth=2)


def _mark_events(axes: Axes, chart: Chart, segment: AxisSegment) -> None:
    """Draw a vertical line at each checkpoint and each alert within the segment."""
    for at in chart.checkpoints:
        if segment.start <= at <= segment.end:
            axes.axvline(at, color=_GREY, linestyle=":", linewidth=1.2, zorder=1)
    for at, _ in chart.alerts:
        if segment.start <= at <= segment.end:
            axes.axvline(at, color=_RED, linewidth=2)


def _style_axes(axes: Axes, segment: AxisSegment, *, labelled: bool) -> None:
    ticks = segment.ticks()
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlim(segment.start, segment.end)
    axes.tick_params(labelbottom=labelled, labelsize=11, left=False, color=_GREY)
    axes.grid(axis="y", color=_LIGHT_GREY)
    axes.set_axisbelow(True)
    for side in ("top", "right"):
        axes.spines[side].set_visible(False)


def _set_y_scale(axes: Axes, panel: Panel) -> None:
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
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _tick_label(value)))


def _tick_label(value: float) -> str:
    """Format a y-axis value in few characters, as in 0.25, 12k or 3e-5."""
    if 1e4 <= abs(value) < 1e6:
        return f"{value / 1000:.3g}k"
    text = f"{value:.4g}" if abs(value) >= 0.001 or not value else f"{value:.1e}"
    return text.replace(".0e", "e").replace("e+0", "e").replace("e-0", "e-").replace("e+", "e")


def _add_legend(figure: Figure, chart: Chart, panels: Sequence[Panel], start: float) -> None:
    """Add a legend for the kinds of mark that appear from the time `start` onwards."""
    handles: dict[str, Line2D | Patch] = {}
    if rules := list(dict.fromkeys(rule for at, rule in chart.alerts if at >= start)):
        name = f"{rules[0]} alert" if len(rules) == 1 else "alerts"
        handles[name] = Line2D([], [], color=_RED, linewidth=2)
    if any(at >= start for at in chart.checkpoints):
        handles["checkpoint"] = Line2D([], [], color=_GREY, linestyle=":", linewidth=1.5)
    if any(panel.usual for panel in panels):
        handles["usual speed"] = Line2D([], [], color="black", linestyle="--", linewidth=1)
    if panels[0].mem_utils:
        handles["memory utilisation"] = Line2D([], [], color=_NAVY, linewidth=1.4)
    if any(panel.bad for panel in panels):
        handles["NaN loss"] = Patch(color=_RED, alpha=0.25)
    if handles:
        figure.legend(
            list(handles.values()),
            list(handles),
            loc="lower left",
            bbox_to_anchor=(_MARGIN, 0.32 / figure.get_figheight()),
            ncols=len(handles),
            frameon=False,
            fontsize=10.5,
            borderpad=0,
            borderaxespad=0,
            handlelength=1.3,
            handletextpad=0.4,
            columnspacing=0.9,
        )


if __name__ == "__main__":
    given = pickle.load(sys.stdin.buffer)
    drawn = figure_of(given) if isinstance(given, Chart) else time_figure_of(given)
    drawn.savefig(sys.stdout.buffer, format="png")
