"""Draws a report's figures with matplotlib."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from picca_engine.errors import printable
from picca_tui.drawing.numbers import ESTIMATE_MARK
from picca_tui.reports.document import Dots, Figure, Heatmap, Panel, Plot, Trace

STYLE: dict[Any, Any] = {
    # A task named $5 and $6 must not be typeset as a formula.
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    # Publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    # The browser sets the text, in scripts that matplotlib's font lacks too.
    "svg.fonttype": "none",
    "svg.hashsalt": "picca",
}
UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
# Okabe and Ito's colours, which the colour-blind can tell apart; the cycles' lengths share no factor.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", "--", "-.", ":")
MARKERS = "os^DvPX<>"
GREY = "#777777"
WIDTH = 9.0
MOST_TICKS = 40
MOST_NUMBERED_CELLS = 16
MOST_NAMED_STAGES = 12


class Drawn(NamedTuple):
    files: dict[str, bytes]
    """Each file's content by its suffix."""
    lacks_glyphs: bool


def draw(figure: Figure) -> Drawn:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        canvas = _laid_out(figure)
        files = {}
        for suffix, metadata in UNDATED.items():
            file = io.BytesIO()
            canvas.savefig(file, format=suffix, dpi=200, metadata=metadata)
            # The first file has settled the layout. With any engine, each figure would be drawn twice.
            canvas.set_layout_engine(None)
            files[suffix] = file.getvalue()
    return Drawn(files, any("missing from" in str(warning.message) for warning in caught))


def _laid_out(figure: Figure) -> matplotlib.figure.Figure:
    panels = figure.panels
    across = min(figure.across, len(panels))
    down = math.ceil(len(panels) / across)
    traces = [trace for panel in panels if isinstance(panel, Plot) for trace in panel.traces]
    labels = list(dict.fromkeys(trace.label for trace in traces if not trace.reference))
    legend = list(dict.fromkeys(_short(trace.label, 48) for trace in traces))
    columns = max(1, min(len(legend), 4, 120 // (max(map(len, legend), default=0) + 8)))
    height = down * max(map(_height, panels)) + 0.2 * math.ceil(len(legend) / columns)
    width = WIDTH if across > 1 else min(WIDTH, _width_alone(panels[0]))
    canvas = matplotlib.figure.Figure((width, height), layout="constrained")
    handles: dict[str, Any] = {}
    for index, panel in enumerate(panels):
        axes = canvas.add_subplot(down, across, index + 1)
        title = textwrap.fill(
            printable(panel.title), int(11 * width / across) - 6, max_lines=3, placeholder=" …"
        )
        # With its height given, matplotlib does not measure the axes again at every draw.
        pad = 17 if isinstance(panel, Plot) and _names_stages(panel) else 6
        axes.set_title(title, loc="left", fontweight="bold", y=1, pad=pad)
        axes.set_xlabel(printable(panel.x))
        match panel:
            case Plot():
                handles |= _plot(axes, panel, labels, across)
            case Dots():
                _dots(axes, panel, labelled=index % across == 0)
            case Heatmap():
                _heatmap(axes, panel, across)
    if handles:
        names = [_short(label, 48) for label in handles]
        columns = max(1, int(columns * width / WIDTH))
        canvas.legend(handles.values(), names, loc="outside lower center", ncols=columns, frameon=False)
    return canvas


def _height(panel: Panel) -> float:
    match panel:
        case Dots():
            return 1.0 + 0.28 * len(panel.rows)
        case Heatmap():
            longest = max(len(_short(name)) for name in panel.columns)
            return 1.0 + 0.05 * longest + 0.34 * min(len(panel.rows), MOST_NUMBERED_CELLS + 2)
    return 3.0


def _width_alone(panel: Panel) -> float:
    return 3.0 + 0.6 * len(panel.columns) if isinstance(panel, Heatmap) else 7.0


def _names_stages(plot: Plot) -> bool:
    return 0 < len(plot.stages) <= MOST_NAMED_STAGES


def _plot(axes: Axes, plot: Plot, labels: list[str], across: int) -> dict[str, Any]:
    handles = {}
    for trace in plot.traces:
        if trace.points:
            handles[trace.label] = _trace(axes, trace, None if trace.reference else labels.index(trace.label))
    axes.set_ylabel(printable(plot.y))
    axes.grid(axis="y")
    if plot.whole_x:
        axes.xaxis.set_major_locator(MaxNLocator(nbins="auto", steps=[1, 2, 5, 10], integer=True))
    if any(trace.names for trace in plot.traces):
        axes.margins(0.15)
    if plot.floor is not None and axes.dataLim.ymin >= plot.floor:
        axes.set_ylim(bottom=plot.floor)
    for _, first, last in plot.stages[1::2]:
        axes.axvspan(first, last, color="#000000", alpha=0.05, linewidth=0)
    if _names_stages(plot):
        # A name gets as many letters as fit above its task's steps.
        per_step = 120 / across / plot.stages[-1][2]
        names = [_short(name, max(4, int(per_step * (last - first)))) for name, first, last in plot.stages]
        above = axes.secondary_xaxis("top")
        above.set_xticks([(first + last) / 2 for _, first, last in plot.stages], names)
        above.tick_params(length=0, labelsize=7, labelcolor="#555555")
        above.spines["top"].set_visible(False)
    return handles


def _trace(axes: Axes, trace: Trace, number: int | None) -> Any:
    colour = GREY if number is None else COLOURS[number % len(COLOURS)]
    if trace.band and trace.line:
        axes.fill_between(*np.array(trace.band).T, color=colour, alpha=0.13, linewidth=0)
    elif trace.band:
        axes.vlines(*np.array(trace.band).T, color=colour, alpha=0.5, linewidth=1)
    for name, point in zip(trace.names, trace.points, strict=False):
        axes.annotate(_short(name), point, xytext=(4, 4), textcoords="offset points", fontsize=7)
    marked = trace.markers or len(trace.points) == 1
    return axes.plot(
        *np.array(trace.points).T,
        color=colour,
        linestyle=(":" if number is None else DASHES[number % len(DASHES)]) if trace.line else "none",
        linewidth=1.4,
        marker=MARKERS[(number or 0) % len(MARKERS)] if marked else None,
        markersize=3.5 if trace.line else 5,
    )[0]


def _dots(axes: Axes, dots: Dots, *, labelled: bool) -> None:
    for row, (_, estimate, seeds) in enumerate(dots.rows):
        axes.plot(seeds, [row] * len(seeds), "|", color=COLOURS[1], markersize=8)
        if estimate is not None:
            axes.plot(estimate.value, row, "o", color=COLOURS[0], markersize=5)
            if estimate.low is not None and estimate.high is not None:
                axes.hlines(row, estimate.low, estimate.high, color=COLOURS[0], linewidth=1.4)
    if dots.line_at is not None:
        axes.axvline(dots.line_at, color=GREY, linewidth=1)
    axes.set_yticks(range(len(dots.rows)), [_short(label, 44) * labelled for label, _, _ in dots.rows])
    axes.set_ylim(len(dots.rows) - 0.5, -0.5)
    axes.grid()


def _heatmap(axes: Axes, heatmap: Heatmap, across: int) -> None:
    values = np.array(heatmap.values, dtype=float)
    low, high = heatmap.limits or (np.nanmin(values) - 0.05, np.nanmax(values) + 0.05)
    edges = [np.arange(count + 1) - 0.5 for count in reversed(values.shape)]
    many = len(heatmap.columns) > MOST_NUMBERED_CELLS
    mesh = axes.pcolormesh(*edges, values, cmap="Blues", vmin=low, vmax=high, rasterized=many)
    axes.invert_yaxis()
    axes.set_ylabel(printable(heatmap.y))
    indices, names = _thinned(heatmap.columns)
    fits = max(map(len, names)) * len(names) < 75 / max(across, 1.5)
    slanted: dict[str, Any] = {} if fits else {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(indices, names, **slanted)
    axes.set_yticks(*_thinned(heatmap.rows))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for row, column in heatmap.estimated:
        corner = column - 0.5, row - 0.5
        axes.add_patch(
            Rectangle(corner, 1, 1, fill=False, hatch="//", edgecolor=GREY, alpha=0.5, linewidth=0)
        )
    if many:
        axes.figure.colorbar(mesh, ax=axes)
        return
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if value > low + 0.6 * (high - low) else "black"
        text = (
            "-"
            if math.isnan(value)
            else ESTIMATE_MARK * ((row, column) in heatmap.estimated) + f"{value:z.1f}"
        )
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    for row, column in heatmap.outlined:
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, linewidth=1.2, clip_on=False))


def _thinned(names: Sequence[str]) -> tuple[range, list[str]]:
    indices = range(0, len(names), math.ceil(len(names) / MOST_TICKS))
    return indices, [_short(names[index]) for index in indices]


def _short(text: str, most: int = 22) -> str:
    """Cuts a name in the middle, as the parts of one dataset differ at their ends."""
    text = printable(text)
    end = most // 3
    return text if len(text) <= most else f"{text[: most - end - 1]}…{text[-end:]}"
