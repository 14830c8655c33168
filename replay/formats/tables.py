"""Tables of numbers, as their makers wrote them or as a spreadsheet saved them again."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from replay.errors import InputError

MAX_ROWS, MAX_BYTES = 5_000_000, 4 * 10**9
_MOST_COLUMNS = 32  # those beyond are points of gaze
_TRUTHS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True, slots=True)
class Cells:
    where: str
    text: dict[str, str]  # in lower case, and empty for null

    def number(self, name: str) -> float | None:
        """True is 1, and false 0."""
        if not (text := self.text[name]):
            return None
        try:
            if math.isfinite(value := _TRUTHS[text] if text in _TRUTHS else float(text)):
                return value
        except ValueError:
            pass
        raise InputError(f"{self.where}: {name} is {text!r}, which is no number")

    def count(self, name: str, below: int = 10**12) -> int | None:
        if (value := self.number(name)) is not None and (value % 1 or not 0 <= value < below):
            raise InputError(f"{self.where}: {name} is {value:g}, and not from 0 to {below - 1:,}")
        return None if value is None else int(value)


def read_table(path: Path, shown: str, columns: Sequence[str]) -> Iterator[Cells]:
    """The rows below the header, which may have one line above it. Errors name it as `shown`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{shown} is larger than {MAX_BYTES / 1e9:g} GB")
        with path.open(encoding="utf-8-sig") as file:
            # No cell holds a separator, so quotes mean nothing.
            lines = enumerate(
                (re.split("[,;\t]", line, maxsplit=_MOST_COLUMNS) for line in file), 1
            )
            rows = ((number, row) for number, row in lines if any(map(_tidy, row[:_MOST_COLUMNS])))
            headers = ([_tidy(cell) for cell in row] for _, row in islice(rows, 2))
            if not (header := next((each for each in headers if set(columns) <= set(each)), None)):
                raise InputError(f"{shown} should have the columns {','.join(columns)}")
            places = {name: header.index(name) for name in columns}
            for number, row in rows:
                if number > MAX_ROWS:
                    raise InputError(f"{shown} has more than {MAX_ROWS:,} rows")
                text = {name: _tidy(row[n]) if n < len(row) else "" for name, n in places.items()}
                yield Cells(f"{shown}, line {number}", text)
    except UnicodeError as error:
        raise InputError(f"{shown} is not UTF-8 text; save it as that") from error
    except OSError as error:
        raise InputError(f"cannot read {shown}: {error}") from error


def _tidy(cell: str) -> str:
    return "" if (text := cell.strip(' "\n').lower()) == "null" else text
