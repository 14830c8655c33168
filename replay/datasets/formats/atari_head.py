"""Atari-HEAD (Zhang et al. 2019): for each trial a table, and screenshots in a folder or a tar."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.episode import Episode
from playfield.replay.datasets.formats.archives import unpacked
from playfield.replay.datasets.formats.human_play import (
    ACTIONS,
    Converter,
    Row,
    Skipped,
    choose_game,
    screens_in,
)
from playfield.replay.datasets.formats.tables import Cells, Table

_TRIAL = re.compile(r"(\d+)_[a-z]+_\d+_", re.I)
_COLUMNS = "frame_id", "episode_id", "score", "unclipped_reward", "action"
_META = "meta_data.csv"


def wanted(entry: PurePosixPath) -> bool:
    """Return whether an archive's entry may be a table or hold screenshots."""
    return entry.suffix.lower() in (".txt", ".csv", ".bz2", ".png")


@dataclass(frozen=True)
class Trial:
    """A trial is one sitting of one player. Errors name its table as `shown`."""

    table: Path
    shown: str
    family: str

    def read(self, converter: Converter, scratch: Path) -> tuple[list[Episode], Skipped]:
        """Return the trial's episodes and what was skipped. Archives are unpacked in `scratch`."""
        rows = self._rows()
        source = self._screenshots(rows)
        if source is None:
            return [], Skipped(["trials with no screenshots"])
        with unpacked(source, scratch, wanted) as found:
            screens = screens_in(found)
            if rows and _has_no_values(rows[-1]):
                screens.pop(rows.pop().frame, None)
            return converter.episodes(self.table.stem, self.family, rows, screens)

    def _screenshots(self, rows: list[Row]) -> Path | None:
        """Return the folder or the archive beside the table that holds its screenshots."""
        beside = {path.name.lower(): path for path in self.table.parent.iterdir()}
        stem = self.table.stem.lower()
        folder = beside.get(stem)
        # A folder may be only partly unpacked.
        if folder and screens_in(folder).keys() >= {row.frame for row in rows}:
            return folder
        return beside.get(f"{stem}.tar.bz2", folder)

    def _rows(self) -> list[Row]:
        """Return the rows in order, with a game over wherever `episode_id` changes."""
        numbered = []
        for cells in Table(self.table, self.shown, _COLUMNS, ragged=True):
            action = cells.count("action", ACTIONS)
            reward = cells.number("unclipped_reward") or 0
            row = Row(_frame_number(cells), action, reward, cells.number("score"))
            numbered.append((row, cells.count("episode_id")))
        numbered.sort(
            key=lambda each: each[0].frame
        )  # a spreadsheet may have sorted them otherwise
        rows: list[Row] = []
        current = None
        for row, episode_id in numbered:
            if episode_id is not None:
                if current is not None and episode_id != current:
                    rows[-1] = rows[-1]._replace(game_over=True)
                current = episode_id
            rows.append(row)
        return rows


def _has_no_values(row: Row) -> bool:
    return row == Row(row.frame, action=None, reward=0, score=None)


def _frame_number(cells: Cells) -> int:
    """Read the number that ends an id such as RZ_2394668_12, or that stands in its place."""
    text = cells.text["frame_id"]
    if match := re.fullmatch(r".*[a-z_]-?(\d{1,12})", text):
        return int(match[1])
    number = None if "_" in text else cells.count("frame_id")
    if number is None:
        raise InputError(f"{cells.where}: frame_id is {text!r}, and should end in a frame's number")
    return number


def find(
    source: Path, folder: Path, games: Collection[str], asked: str | None
) -> tuple[str, list[Trial], Skipped, bool]:
    """Return the game, its trials in order, what was skipped, and whether chains are known.

    A chain is of trials that resume one another. `folder` is `source`, unpacked.
    """
    tables, skipped = _find_tables(folder)
    if not tables:
        raise InputError(
            f"{source} has no trial's table, <trial>_<subject>_<n>_<date>.txt; name one game's "
            "folder or zip"
        )
    meta = _find_meta(source, folder)
    named, resumes = _read_meta(meta) if meta else ({}, {})

    def game_of(number: int) -> str | None:
        path = source.absolute() / tables[number].relative_to(folder)
        nearest_first = reversed(path.parent.parts[-3:])
        folders = [part.lower().removesuffix(".zip") for part in nearest_first]
        for name in (named.get(number), *folders):
            if name in games:
                return name
        return None

    game = choose_game(source, {name for name in map(game_of, tables) if name}, asked)
    trials = [
        Trial(
            table=path,
            shown=str(source / path.relative_to(folder)),
            family=f"trial {_first_of_chain(number, resumes)}",
        )
        for number, path in sorted(tables.items())
        if game_of(number) in (game, None)
    ]
    return game, trials, skipped, meta is not None


def _find_tables(folder: Path) -> tuple[dict[int, Path], Skipped]:
    """Return each trial's table by its number, and count what that leaves out."""
    numbers = set()
    copies = []
    for path in _files(folder):
        if match := _TRIAL.match(path.name):
            numbers.add(int(match[1]))
            if path.suffix.lower() in (".txt", ".csv"):
                copies.append((int(match[1]), path))
    # The original comes last and wins: a copy has a longer name, or is a .csv.
    copies.sort(key=lambda each: (-len(each[1].name), each[1].name.lower(), each))
    tables = dict(copies)
    skipped = {
        "second tables": len(copies) - len(tables),
        "trials with no table": len(numbers - tables.keys()),
    }
    return tables, Skipped(skipped)


def _find_meta(source: Path, folder: Path) -> Path | None:
    above = [parent / _META for parent in source.absolute().parents[:2]]
    for path in chain(_files(folder), above):
        if path.name.lower() == _META and path.is_file():
            return path
    return None


def _first_of_chain(number: int, resumes: dict[int, int]) -> int:
    """Return the trial that this one goes back to, even if a bad table makes the chain a loop."""
    seen = {number}
    while (before := resumes.get(number)) and before not in seen:
        seen.add(before)
        number = before
    return number


def _files(folder: Path) -> Iterator[Path]:
    """Yield the entries at any depth, but not the thousands inside a trial's own folder."""
    for path in folder.iterdir():
        if path.is_dir() and not _TRIAL.match(path.name):
            yield from _files(path)
        else:
            yield path


def _read_meta(path: Path) -> tuple[dict[int, str], dict[int, int]]:
    """Return each trial's game, and the trial that it resumes or 0."""
    games = {}
    resumes = {}
    for cells in Table(path, str(path), ("gamename", "trial_id", "load_trial")):
        number = cells.count("trial_id")
        if number is not None:
            games[number] = cells.text["gamename"].removesuffix("_highscore")
            resumes[number] = cells.count("load_trial") or 0
    return games, resumes
