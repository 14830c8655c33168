"""Tables of numbers, as their makers wrote them or as a spreadsheet saved them again."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.formats.numbers import readings

MAX_ROWS = 5_000_000
MAX_BYTES = 4 * 10**9
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_TRUTHS = {"true": 1.0, "false": 0.0}
_NULLS = {"null", "na", "n/a", "none"}
Allows = Callable[[float], bool]  # whether a column can hold a value

csv.field_size_limit(2**31 - 1)  # all of a frame's gaze may be in one cell


@dataclass(frozen=True, slots=True)
class Cells:
    """The cells are one row of a table, by the names of their columns."""

    table: "Table"
    line: int
    text: dict[str, str]  # in lower case, and empty for null

    @property
    def where(self) -> str:
        """Return the table and the line, for an error."""
        return f"{self.table.shown}, line {self.line}"

    def number(self, name: str) -> float | None:
        """Read a cell that may hold any number. True is 1, and false 0."""
        return self._read(name, lambda _: True, "a number")

    def count(self, name: str, below: int = 10**12) -> int | None:
        """Read a cell that holds a whole number from 0."""
        expected = f"a whole number from 0 to {below - 1:,}"
        value = self._read(name, lambda value: value % 1 == 0 and 0 <= value < below, expected)
        return None if value is None else int(value)

    def _read(self, name: str, allows: Allows, expected: str) -> float | None:
        text = self.text[name]
        if not text:
            return None
        values = _allowed_readings(text, allows)
        if not values:
            shown = text if text.isdecimal() else repr(text)
            raise InputError(f"{self.where}: {name} is {shown}, and should be {expected}")
        if len(set(values.values())) == 1:
            return min(values.values())
        mark = self.table.decimal_mark(name, allows)
        # Where commas part the cells, a comma is seldom the decimal mark as well.
        if mark is None and self.table.delimiter == "," and "," in text:
            mark = "."
        if mark is None:
            low, high = sorted(values.values(), key=abs)
            raise InputError(
                f"{self.where}: {name} is {text!r}, which could be {low:g} or {high:g}; save the "
                "table with neither thousands separators nor three decimals"
            )
        return values[mark]


class Table:
    """A table is a file whose header names these `columns`. Errors name it as `shown`.

    Its delimiter is the one that parts the header, which may lie below a title. In a `ragged`
    table, the last column runs on beyond the header, with pairs of numbers.
    """

    def __init__(
        self, path: Path, shown: str, columns: Sequence[str], ragged: bool = False
    ) -> None:
        self.shown = shown
        self._path = path
        self._ragged = ragged
        self._marks: dict[str, str | None] = {}
        self.delimiter, self._header_line, header = self._find_header(columns)
        if twice := [name for name in columns if header.count(name) > 1]:
            raise InputError(f"{shown} has the column {twice[0]} twice")
        self._places = {name: header.index(name) for name in columns}
        self._width = max(place for place, name in enumerate(header) if name) + 1

    def __iter__(self) -> Iterator[Cells]:
        with self._opened() as file:
            lines = islice(file, self._header_line, None)
            for line, row in self._records(lines):
                if line > MAX_ROWS:
                    raise InputError(f"{self.shown} has more than {MAX_ROWS:,} rows")
                row += [""] * (self._width + 1 - len(row))
                if not any(map(_tidy, row[: self._width])):
                    continue
                text = {name: _tidy(row[place]) for name, place in self._places.items()}
                cells = Cells(self, line, text)
                self._check_width(row, cells)
                yield cells

    def _check_width(self, row: list[str], cells: Cells) -> None:
        """Refuse a row in which a number was split at its comma, which shifts the later ones."""
        if self._ragged:
            if not _are_pairs(row[self._width - 1 :]):
                raise InputError(
                    f"{cells.where} has a value too many; a number with a comma needs quotes"
                )
        else:
            extra = _tidy(row[self._width])
            if readings(extra):
                raise InputError(f"{cells.where}: the value {extra} lies beyond the columns")

    def decimal_mark(self, name: str, allows: Allows) -> str | None:
        """Return the mark that a column's other cells show it to have, if they agree on one."""
        if name not in self._marks:
            found = (_allowed_readings(cells.text[name], allows) for cells in self)
            marks = {min(values) for values in found if len(values) == 1}
            self._marks[name] = marks.pop() if len(marks) == 1 else None
        return self._marks[name]

    def _find_header(self, columns: Sequence[str]) -> tuple[str, int, list[str]]:
        """Return the delimiter, the header's line from 1, and the names in it."""
        names = {_letters(name): name for name in columns}
        with self._opened() as file:
            for number, line in enumerate(islice(file, _MOST_TITLE_LINES), 1):
                for delimiter in _DELIMITERS:
                    cells = _split(line, delimiter)
                    header = [names.get(_letters(cell), _tidy(cell)) for cell in cells]
                    if set(columns) <= set(header):
                        return delimiter, number, header
        raise InputError(f"{self.shown} should have the columns {','.join(columns)}")

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        """Yield each record with the number of its first line. A quoted cell may span lines."""
        taken: list[str] = []

        def noting() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        number = self._header_line + 1
        for row in csv.reader(noting(), delimiter=self.delimiter, skipinitialspace=True):
            # The lenient reader, which allows padded cells, lets a stray quote swallow rows.
            if len(taken) > 1 and not _is_well_quoted(taken, self.delimiter):
                raise InputError(f"{self.shown}, line {number}: a quotation mark is not closed")
            yield number, _unwrapped(row, self.delimiter)
            number += len(taken)
            taken.clear()

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        try:
            if self._path.stat().st_size > MAX_BYTES:
                raise InputError(f"{self.shown} is larger than {MAX_BYTES / 1e9:g} GB")
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                yield file
        except UnicodeError as error:
            raise InputError(f"{self.shown} is not UTF-8 text; save it as that") from error
        except (OSError, csv.Error) as error:
            raise InputError(f"cannot read {self.shown}: {error}") from error


def _are_pairs(cells: list[str]) -> bool:
    """Return whether these cells hold pairs. One may hold them all, and empty ones are padding."""
    count = sum(map(bool, map(str.strip, cells)))  # there may be thousands in a row
    if count <= 1:
        return True
    return count % 2 == 0 and cells[1].strip().lower() not in _NULLS


def _split(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return _unwrapped(row, delimiter)


def _unwrapped(row: list[str], delimiter: str) -> list[str]:
    """Split a line that a spreadsheet with another delimiter took for one cell, and quoted."""
    if len(row) != 1 or delimiter not in row[0]:
        return row
    return next(csv.reader(row, delimiter=delimiter, skipinitialspace=True))


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _allowed_readings(text: str, allows: Allows) -> dict[str, float]:
    """Return the cell's value under each decimal mark that gives an allowed one."""
    if text in _TRUTHS:
        values = dict.fromkeys(".,", _TRUTHS[text])
    elif text.isdecimal() and len(text) < 16:  # nearly every cell, and much faster to read
        values = dict.fromkeys(".,", float(text))
    else:
        values = readings(text)
    return {mark: value for mark, value in values.items() if allows(value)}


def _letters(name: str) -> str:
    """Return what "Trial ID" and "trial_id" have in common."""
    return re.sub(r"[\s_-]", "", name.lower())


def _tidy(cell: str) -> str:
    text = cell.strip().lower()
    return "" if text in _NULLS else text
