"""A table's cells become text for a reader here, and rows of numbers for another program."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from playfield.cluster.report.content import Cell, Column, IntervalFigure, LineFigure, Table
from playfield.cluster.report.statistics import Estimate
from playfield.cluster.run.folder import spreadsheet_cell
from playfield.replay.common.text import printable, value_text

Record = dict[str, str | float | None]


class Shown(NamedTuple):
    """This is a cell as a reader sees it."""

    text: str
    interval: tuple[str, str] | None = None


def shown(column: Column, cell: Cell) -> Shown:
    """Return the cell's text, which is empty if it has no value."""
    if cell is None:
        return Shown("")
    if isinstance(cell, str):
        return Shown(printable(cell))
    form = column.form or value_text
    if not isinstance(cell, Estimate):
        return Shown(form(cell))
    if cell.interval is None:
        return Shown(form(float(cell.value)))
    low, high = cell.interval.tolist()
    return Shown(form(float(cell.value)), (form(low), form(high)))


def records(table: Table) -> list[Record]:
    """Return the rows as dicts of unrounded values. An interval's ends get keys of their own."""
    rows: list[Record] = [{} for _ in table.rows]
    for index, column in enumerate(table.columns):
        key = column.heading
        while rows and key in rows[0]:  # a variant may be named like another column
            key += "'"
        cells = [row[index] for row in table.rows]
        has_estimates = any(isinstance(cell, Estimate) for cell in cells)
        for row, cell in zip(rows, cells, strict=True):
            row[key] = float(cell.value) if isinstance(cell, Estimate) else cell
            if has_estimates:
                interval = cell.interval if isinstance(cell, Estimate) else None
                low, high = (None, None) if interval is None else interval.tolist()
                row |= {f"{key} low": low, f"{key} high": high}
    return rows


def plotted_points(figure: LineFigure | IntervalFigure) -> Iterator[Record]:
    """Yield the figure's points, so that they can be drawn in another style."""
    if isinstance(figure, IntervalFigure):
        columns = [Column("Variant"), *map(Column, figure.panels)]
        rows = list(zip(figure.labels, *figure.panels.values(), strict=True))
        yield from records(Table(figure.name, figure.title, figure.caption, columns, rows))
        return
    for panel in figure.panels:
        for line in panel.lines:
            interval = line.y.interval
            ends = np.full((2, len(line.x)), None) if interval is None else interval
            series = (each.tolist()[: line.measured] for each in (line.x, line.y.value, *ends))
            for x, y, low, high in zip(*series, strict=True):
                place: Record = {"Panel": panel.title, "Line": line.label, "Axis": panel.x_label}
                yield place | {"x": x, "y": y, "y low": low, "y high": high}


def csv_text(rows: Sequence[Mapping[str, str | float | None]]) -> str:
    """Return the records as CSV, in which no text starts as a formula does."""
    text = io.StringIO()
    writer = csv.writer(text)
    header = {name: name for name in rows[0]}
    for row in [header, *rows]:
        safe = (printable(cell) if isinstance(cell, str) else cell for cell in row.values())
        writer.writerow(map(spreadsheet_cell, safe))
    return text.getvalue()
