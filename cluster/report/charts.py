"""The report draws the learning curves of each env."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from playfield.cluster.report.groups import Group, Variant
from playfield.cluster.report.statistics import estimate

POINTS = 100


def colour(variant: Variant) -> str:
    """Return the colour that a variant has throughout the page."""
    return str(list(TABLEAU_COLORS.values())[(variant.number - 1) % len(TABLEAU_COLORS)])


def chart(groups: Sequence[Group]) -> bytes | None:
    """Return an SVG with a panel for each unit of work and one for time, if any run has a score."""
    drawn = [each for each in groups if any(run.curve.size for run in each.runs)]
    if not drawn:
        return None
    units = sorted({each.runs[0].config.unit for each in drawn})
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = dict(
        zip([*units, "minutes"], figure.subplots(1, len(units) + 1, sharey=True), strict=True)
    )
    for each in drawn:
        curves = [run.curve for run in each.runs if run.curve.size]
        _draw(panels[each.runs[0].config.unit], each, [curve[[0, 2]] for curve in curves])
        _draw(panels["minutes"], each, [curve[1:] for curve in curves])
    for unit, axes in panels.items():
        axes.set_xlabel(
            {"steps": "environment steps", "minutes": "minutes of training"}.get(unit, unit)
        )
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    for unit in units:
        panels[unit].xaxis.set_major_formatter(EngFormatter(sep=""))
    panels[units[0]].set_ylabel("score")
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _draw(axes: Any, group: Group, curves: Sequence[np.ndarray]) -> None:
    """Each curve is (2, points). They are joined only where all of them have been."""
    own, style = colour(group.variant), "-" if group.finished else ":"
    for x, y in curves:
        every = math.ceil(len(x) / (4 * POINTS))
        axes.plot(x[::every], y[::every], style, color=own, alpha=0.3, linewidth=0.7)
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if start >= end:  # each has only a final evaluation, say
        axes.scatter(*np.array([curve[:, -1] for curve in curves]).T, color=own)
        return
    grid = np.linspace(start, end, POINTS)
    value, interval = estimate([np.stack([np.interp(grid, *curve) for curve in curves], 1)])
    axes.plot(grid, value, style, color=own, linewidth=2)
    if interval is not None:
        axes.fill_between(grid, *interval, color=own, alpha=0.18, linewidth=0)
