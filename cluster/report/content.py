"""A report's figures and tables are plain data, from which each of its formats is made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from playfield.cluster.report.curves import Curve
from playfield.cluster.report.statistics import Estimate
from playfield.replay.common.text import score_text

Cell = str | float | Estimate | None


class Column(NamedTuple):
    """A column with a `form` holds numbers or estimates, which that function turns into text."""

    heading: str
    form: Callable[[float], str] | None = None


@dataclass(frozen=True)
class Part:
    """A part of a report is shown on the page, and written to files of its `name`."""

    name: str  # never a user's text
    title: str
    caption: str


@dataclass(frozen=True)
class Table(Part):
    """A table has a cell for each column in each row."""

    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]


class Style(NamedTuple):
    """A style says whose line it is, so that it looks the same in every figure."""

    number: int
    published: bool = False
    finished: bool = True


class Line(NamedTuple):
    """A line is an estimate at each of some positions."""

    label: str
    style: Style
    x: np.ndarray
    y: Estimate
    runs: Sequence[Curve] = ()  # that the estimate was made from
    measured: int | None = None  # how many of its points are, if the last only continues the line


class Panel(NamedTuple):
    """A panel is one pair of axes."""

    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]


@dataclass(frozen=True)
class LineFigure(Part):
    """A line figure has panels with one legend for all."""

    panels: Sequence[Panel]
    profile: bool = False  # its lines are steps, and its positions are scores

    @property
    def has_baselines(self) -> bool:
        """Tell whether any line is a published one."""
        return any(line.style.published for panel in self.panels for line in panel.lines)


@dataclass(frozen=True)
class IntervalFigure(Part):
    """An interval figure has labelled rows, and a panel for each quantity."""

    labels: Sequence[str]
    styles: Sequence[Style]
    panels: dict[str, Sequence[Estimate]]
    probability: bool = False


class Section(NamedTuple):
    """A section is a heading of the page, with its parts."""

    title: str
    parts: Sequence[Part]


def score_column(heading: str) -> Column:
    """Return a column of scores."""
    return Column(heading, score_text)


def percent_column(heading: str) -> Column:
    """Return a column of normalised scores."""
    return Column(f"{heading} (%)", "{:z,.1f}".format)


def count_column(heading: str) -> Column:
    """Return a column of whole numbers."""
    return Column(heading, "{:,.0f}".format)


def capitalised(text: str) -> str:
    """Return the text with a capital at its start, and the rest as it is."""
    return text[:1].upper() + text[1:]
