"""Published scores are read from a CSV file, as a spreadsheet or a script may have saved it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from playfield.actors.envs.atari.vector import game_of
from playfield.cluster.report.curves import Curve
from playfield.replay.common.errors import InputError
from playfield.replay.common.text import printable

MAX_BYTES = 10_000_000
MAX_AGENTS = 100
_NEEDED = ("agent", "game", "frames", "score")
_OPTIONAL = ("protocol", "source")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


class Point(NamedTuple):
    """A point is one row of the file."""

    line: int
    score: float
    protocol: str
    source: str


@dataclass(frozen=True, eq=False)
class Baseline:
    """A baseline is one published agent, with its points by `game_key` and then by frames."""

    number: int
    agent: str
    points: dict[str, dict[float, Point]] = field(default_factory=dict)

    def curve(self, env: str) -> Curve | None:
        """Return the agent's scores on an env or a game, if it has any."""
        if not (points := self.points.get(game_key(env))):
            return None
        return Curve(*np.array([(frames, points[frames].score) for frames in sorted(points)]).T)


def game_key(name: str) -> str:
    """Return what `Ms. Pac-Man`, `ms_pacman` and `ALE/MsPacman-v5` have in common."""
    return re.sub(r"['\u2019]s\b|[\W_]", "", _folded(game_of(name) or name))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def read_baselines(path: Path) -> list[Baseline]:
    """Return the file's agents, in its order. A row with an empty score is skipped."""
    try:
        rows = [(line, row) for line, row in _rows(_text(path)) if row["score"]]
        if not rows:
            raise ValueError("it has no scores")
        return _baselines(rows)
    except (ValueError, csv.Error) as error:
        raise InputError(f"cannot use the baselines in {path}: {error}") from error


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 10**6} MB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(error.strerror) from error
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text; save it as CSV UTF-8") from error


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row below the header, with its line. The header shows what the delimiter is."""
    lines = list(io.StringIO(text, newline=None))
    top, delimiter, header = _find_header(lines)
    if sum(line.count('"') for line in lines[top:]) % 2:  # which would swallow the later rows
        odd = next(n for n, line in enumerate(lines[top:], top + 1) if line.count('"') % 2)
        raise ValueError(f"line {odd} has a quote that is never closed")
    reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True)
    for raw in reader:
        line, cells = top + reader.line_num, [" ".join(cell.split()) for cell in raw]
        if not any(cells) or re.match(r"#(?!\d)", cells[0]) or _names(cells) == header:
            continue
        if any(cells[len(header) :]):
            raise ValueError(
                f"line {line} has more cells than the header; quote a cell that holds {delimiter!r}"
            )
        row = dict(zip(header, cells, strict=False))
        for name in _NEEDED:
            if name not in row or not (row[name] or name == "score"):
                raise ValueError(f"line {line} has no {name}")
        yield line, row


def _find_header(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the header's line, its delimiter and its names. A title may stand above it."""
    candidates = [
        (number, delimiter, _names(next(csv.reader([line], delimiter=delimiter), [])))
        for number, line in enumerate(lines[:20] or [""], 1)
        for delimiter in ",;\t|"
    ]
    number, delimiter, header = max(candidates, key=lambda each: len({*_NEEDED} & {*each[2]}))
    if missing := [name for name in _NEEDED if name not in header]:
        raise ValueError(f"it has no column {missing[0]!r}; it needs {', '.join(_NEEDED)}")
    if repeated := [name for name in _NEEDED + _OPTIONAL if header.count(name) > 1]:
        raise ValueError(f"it has two columns {repeated[0]!r}")
    return number, delimiter, header


def _names(cells: Sequence[str]) -> list[str]:
    names = (cell.strip().strip('"').lower() for cell in cells)
    return ["game" if name == "env" else name for name in names]


def _baselines(rows: Sequence[tuple[int, dict[str, str]]]) -> list[Baseline]:
    mark = _decimal_mark([(line, row[name]) for line, row in rows for name in ("frames", "score")])
    agents: dict[str, Baseline] = {}
    for line, row in rows:
        frames, score = _number(row["frames"], mark), _number(row["score"], mark)
        if frames is None or frames < 0:
            raise ValueError(f"line {line} has frames = {row['frames']!r}; give a number from 0")
        if score is None:
            raise ValueError(f"line {line} has score = {row['score']!r}; give a number")
        new = Baseline(len(agents), printable(row["agent"]))
        points = agents.setdefault(_folded(row["agent"]), new).points
        point = Point(line, score, row.get("protocol", ""), row.get("source", ""))
        first = points.setdefault(game_key(row["game"]), {}).setdefault(frames, point)
        if first.score != score:
            raise ValueError(
                f"lines {first.line} and {line} give different scores for the same agent, game "
                "and frames; keep one, or their mean"
            )
        if len(agents) > MAX_AGENTS:
            raise ValueError(f"it has more than {MAX_AGENTS} agents")
    return list(agents.values())


def _decimal_mark(cells: Sequence[tuple[int, str]]) -> str:
    """Return the mark under which more of the cells are numbers."""
    readings = [(_number(text, "."), _number(text, ",")) for _, text in cells]
    by_point, by_comma = (sum(each[side] is not None for each in readings) for side in (0, 1))
    if by_point == by_comma:
        for (line, text), (point, comma) in zip(cells, readings, strict=True):
            if "," in text and point != comma and None not in (point, comma):
                raise ValueError(
                    f"line {line} has {text!r}, which may be {point:g} or {comma:g}; "
                    "write one of those"
                )
    return "." if by_point >= by_comma else ","


def _number(text: str, mark: str) -> float | None:
    """Read a number such as 1e6, 10M or 1,000.5, or return None."""
    separator = "[, _']" if mark == "." else "[. _']"
    whole = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|\d*"
    pattern = rf"([+-]?)({whole})(?:[{mark}](\d*))?(e[+-]?\d+)? ?([kmb]?)"
    found = re.fullmatch(pattern, _folded(text).replace("\N{MINUS SIGN}", "-"))
    if not found or not (found[2] or found[3]):
        return None
    sign, digits, fraction, exponent, multiple = found.groups("")
    digits = re.sub(separator, "", digits)
    value = float(f"{sign}{digits}.{fraction}{exponent}") * _MULTIPLES[multiple]
    return value if math.isfinite(value) else None
