"""Matplotlib draws each figure here, as SVG for the page and as PDF for a paper."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from playfield.cluster.report.content import IntervalFigure, Line, LineFigure, Panel, Style
from playfield.cluster.report.published import FOOTNOTE
from playfield.replay.common.text import printable

# All else, such as the typeface, follows the user's matplotlibrc.
_SETTINGS: dict[Any, Any] = {
    "text.usetex": False,  # a user's label is never markup
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # TrueType, since many venues refuse Type 3 fonts
    "svg.fonttype": "path",
    "svg.hashsalt": "playfield",  # the same runs give the same files
    "savefig.bbox": "standard",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # finding its place would measure every tick
    "legend.fontsize": 8,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
}
_COLOURS = matplotlib.color_sequences["tab10"]
_PUBLISHED_COLOURS = ("#000000", "#393b79", "#637939", "#8c6d31", "#843c39", "#7b4173", "#666666")
_MARKERS = "os^DvPX<>*"
_DASHES = ("-", "--", "-.")
_WITH_SUFFIX = EngFormatter(sep="", usetex=False, useMathText=False)
_MOST_MARKERS = 12  # on one line
_FEW_LINES = 3  # with more in a panel, single runs would hide them
_CHARACTER_INCHES = 0.066  # the usual width of a label's characters
_LINE_INCHES = 0.17
_LABEL_CHARACTERS = 43  # a longer label is wrapped, so that a legend has room for two columns


class Drawing(NamedTuple):
    """A drawing is a figure in both formats."""

    svg: bytes
    pdf: bytes
    inches: float  # its width
    lacks_glyphs: bool


def draw(content: LineFigure | IntervalFigure) -> Drawing:
    """Draw the figure."""
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        figure = _lines(content) if isinstance(content, LineFigure) else _intervals(content)
        title = content.title
        if isinstance(content, LineFigure) and len(content.panels) == 1:
            title += f": {content.panels[0].title}"
        figure.suptitle(_wrapped(title, int(figure.get_figwidth() * 10)), fontweight="bold")
        # Laid out once, since saving would draw the figure twice for each format.
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine(None)
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Title": content.title})
    lacks_glyphs = any("missing from" in str(each.message) for each in warned)
    return Drawing(svg.getvalue(), pdf.getvalue(), figure.get_figwidth(), lacks_glyphs)


def appearance(style: Style) -> dict[str, Any]:
    """Return a line's properties. The first 100 variants differ in their colour or their marker."""
    tens, ones = divmod(style.number, 10)
    marker = _MARKERS[(ones + tens) % 10]
    if style.published:
        colour = _PUBLISHED_COLOURS[style.number % len(_PUBLISHED_COLOURS)]
        hollow = {"markerfacecolor": "white", "markeredgewidth": 0.8, "markersize": 4.5}
        return {"color": colour, "marker": marker, "linestyle": ":", "linewidth": 1, **hollow}
    return {
        "color": _COLOURS[ones],
        "marker": marker,
        "linestyle": _DASHES[tens % len(_DASHES)],
        "linewidth": 1.5,
        "markersize": 3.5,
        "alpha": 1 if style.finished else 0.45,
        "zorder": 3,
    }


def _wrapped(text: str, width: int = _LABEL_CHARACTERS) -> str:
    return "\n".join(textwrap.fill(printable(line), width) for line in text.split("\n"))


def _inches(labels: Iterable[str]) -> float:
    return _CHARACTER_INCHES * max(len(line) for label in labels for line in label.split("\n"))


def _lines(content: LineFigure) -> Figure:
    count = len(content.panels)
    columns = min(count, 5, 2 if count == 4 else max(3, math.ceil(math.sqrt(count))))
    rows = math.ceil(count / columns)
    width = max(7.0, 2.1 * columns)
    row_height = {1: 3.6, 2: 2.6}.get(columns, 1.9)

    entries = {(line.style, line.label) for panel in content.panels for line in panel.lines}
    ordered = sorted(entries, key=lambda each: (each[0].published, each[0].number, each[1]))
    labels = [_wrapped(label) for _, label in ordered]
    legend_columns = max(1, min(len(labels), int(width / (_inches(labels) + 0.6))))
    legend_rows = math.ceil(len(labels) / legend_columns)
    legend_height = _LINE_INCHES * (legend_rows + sum(label.count("\n") for label in labels))

    figure = Figure(figsize=(width, rows * row_height + legend_height + 0.5), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    same_axis = len({panel.x_label for panel in content.panels}) == 1
    for index, panel in enumerate(content.panels):
        axes = figure.add_subplot(grid[index])
        _panel(axes, panel, content.profile, is_large=columns <= 2)
        if count > 1:
            axes.set_title(_wrapped(panel.title, 45 if columns <= 2 else 28))
        if index % columns == 0:
            axes.set_ylabel(panel.y_label)
        if index + columns >= count or not same_axis:
            axes.set_xlabel(panel.x_label)
    handles = [Line2D([], [], **appearance(style)) for style, _ in ordered]
    is_marked = any(style.published and label.endswith(" *") for style, label in ordered)
    figure.legend(
        handles,
        labels,
        loc="outside lower center",
        ncols=legend_columns,
        frameon=False,
        handlelength=2.8,
        columnspacing=1.2,
        title=FOOTNOTE if is_marked else None,
        title_fontsize=7,
    )
    return figure


def _panel(axes: Axes, panel: Panel, is_profile: bool, is_large: bool) -> None:
    ours = [line for line in panel.lines if not line.style.published]
    for line in panel.lines:
        _line(axes, line, is_profile, 0.18 if len(ours) <= _FEW_LINES and not is_profile else 0.08)
        if is_large and len(ours) <= _FEW_LINES and len(line.runs) > 1:
            for x, score in line.runs:
                axes.plot(x, score, color=appearance(line.style)["color"], alpha=0.3, linewidth=0.5)
    axes.xaxis.set_major_locator(MaxNLocator("auto" if is_large else 5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator("auto" if is_large else 5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(_tick))
    axes.yaxis.set_major_formatter(FuncFormatter(_tick))
    if is_profile:
        axes.set_ylim(-0.02, 1.02)
        axes.margins(x=0)
    else:
        axes.set_xlim(left=0)


def _tick(value: float, _: object = None) -> str:
    """Large numbers get a suffix, but small ones none, since 500m would read as minutes."""
    if abs(value) >= 1000:
        return _WITH_SUFFIX(value)
    return f"{round(value, 12):zg}".replace("-", "\N{MINUS SIGN}")


def _line(axes: Axes, line: Line, is_profile: bool, band_alpha: float) -> None:
    look = appearance(line.style)
    points = line.measured or len(line.x)
    every = math.ceil(points / _MOST_MARKERS)
    marked = slice(7 * line.style.number % every, points, every)  # staggered, as lines may coincide
    steps = "steps-post" if is_profile else "default"
    axes.plot(
        line.x,
        line.y.value,
        markevery=marked,
        drawstyle=steps,
        clip_on=False,
        in_layout=False,
        **look,
    )
    if line.y.interval is None:
        return
    low, high = line.y.interval
    if len(line.x) == 1:
        axes.vlines(line.x, low, high, color=look["color"], alpha=0.5)
    else:
        band = {"color": look["color"], "alpha": band_alpha, "linewidth": 0}
        axes.fill_between(line.x, low, high, step="post" if is_profile else None, **band)


def _intervals(content: IntervalFigure) -> Figure:
    labels = [_wrapped(label) for label in content.labels]
    row_height = 0.12 + 0.13 * max(label.count("\n") + 1 for label in labels)
    width = max(7.0, _inches(labels) + 1.3 * len(content.panels))
    figure = Figure(figsize=(width, 1.0 + row_height * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(content.panels), sharey=True, squeeze=False)[0]
    for axes, (quantity, estimates) in zip(panels, content.panels.items(), strict=True):
        for row, (style, (value, interval)) in enumerate(
            zip(content.styles, estimates, strict=True)
        ):
            look = appearance(style) | {
                "markersize": 5,
                "markeredgecolor": "black",
                "markeredgewidth": 0.5,
            }
            if interval is not None:
                axes.plot(
                    interval,
                    [row, row],
                    color=look["color"],
                    alpha=0.5,
                    linewidth=8,
                    solid_capstyle="butt",
                )
            axes.plot(value, row, **look)
        axes.set_xlabel(quantity)
        axes.grid(False, axis="y")
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(
            MaxNLocator(4 if len(panels) > 1 else "auto", steps=[1, 2, 5, 10])
        )
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
        if content.probability:
            axes.set_xlim(-0.02, 1.02)
            axes.axvline(0.5, color="black", linewidth=0.8, linestyle="--")
    panels[0].set_yticks(np.arange(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    return figure
