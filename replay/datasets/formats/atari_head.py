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
    return entry.suffix.lower() in (".txt", ".csv", ".bz2", ".png")


@dataclass(frozen=True)
class Trial:
    table: Path
    shown: str
    family: str

    def read(self, converter: Converter, scratch: Path) -> tuple[list[Episode], Skipped]:
        rows, stem = self._rows(), self.table.stem
        beside = {path.name.lower(): path for path in self.table.parent.iterdir()}
        folder, archive = (beside.get(stem.lower() + end) for end in ("", ".tar.bz2"))
        # A folder may be only partly unpacked.
        whole = folder and screens_in(folder).keys() >= {row.frame for row in rows}
        if not (source := folder if whole else archive or folder):
            return [], Skipped(["trials with no screenshots"])
        with unpacked(source, scratch, wanted) as found:
            screens = screens_in(found)
            if rows and rows[-1][1:] == (None, 0, None, False):  # a last row with no values
                screens.pop(rows.pop().frame, None)
            return converter.episodes(stem, self.family, rows, screens)

    def _rows(self) -> list[Row]:
        numbered = []
        for cells in Table(self.table, self.shown, _COLUMNS, ragged=True):
            action, reward = cells.count("action", ACTIONS), cells.number("unclipped_reward")
            row = Row(_frame_number(cells), action, reward or 0, cells.number("score"))
            numbered.append((row, cells.count("episode_id")))
        rows: list[Row] = []
        episode = None
        # A spreadsheet may have sorted them otherwise.
        for row, now in sorted(numbered, key=lambda each: each[0].frame):
            if None not in (episode, now) and episode != now:
                rows[-1] = rows[-1]._replace(game_over=True)
            episode = episode if now is None else now
            rows.append(row)
        return rows


def _frame_number(cells: Cells) -> int:
    """Read the number that ends an id such as RZ_2394668_12, or that stands in its place."""
    text = cells.text["frame_id"]
    if match := re.fullmatch(r".*[a-z_]-?(\d{1,12})", text):
        return int(match[1])
    if "_" in text or (number := cells.count("frame_id")) is None:
        raise InputError(f"{cells.where}: frame_id is {text!r}, and should end in a frame's number")
    return number


def find(
    source: Path, folder: Path, games: Collection[str], asked: str | None
) -> tuple[str, list[Trial], Skipped, bool]:
    """The game, its trials in order, what is left, and whether chains are known. `folder` is
    `source`, unpacked."""
    found = [(int(m[1]), path) for path in _files(folder) if (m := _TRIAL.match(path.name))]
    copies = [(number, path) for number, path in found if path.suffix.lower() in (".txt", ".csv")]
    # The original comes last and wins: a copy has a longer name, or is a .csv.
    tables = dict(sorted(copies, key=lambda each: (-len(each[1].name), each[1].name.lower(), each)))
    if not tables:
        raise InputError(
            f"{source} has no trial's table, <trial>_<subject>_<n>_<date>.txt; name one game's "
            "folder or zip"
        )
    orphans = {number for number, _ in found} - tables.keys()
    skipped = {"second tables": len(copies) - len(tables), "trials with no table": len(orphans)}
    near = [each / _META for each in source.absolute().parents[:2]]
    metas = (p for p in chain(_files(folder), near) if p.name.lower() == _META and p.is_file())
    meta = next(metas, None)
    named, resumes = _read_meta(meta) if meta else ({}, {})

    def game_of(number: int) -> str | None:
        path = source.absolute() / tables[number].relative_to(folder)
        folders = (part.lower().removesuffix(".zip") for part in reversed(path.parent.parts[-3:]))
        return next((name for name in (named.get(number), *folders) if name in games), None)

    def first_of_chain(number: int) -> int:
        seen = {number}
        while (before := resumes.get(number)) and before not in seen:
            seen.add(number := before)
        return number

    game = choose_game(source, {name for name in map(game_of, tables) if name}, asked)
    trials = [
        Trial(path, str(source / path.relative_to(folder)), f"trial {first_of_chain(number)}")
        for number, path in sorted(tables.items())
        if game_of(number) in (game, None)
    ]
    return game, trials, Skipped(skipped), meta is not None


def _files(folder: Path) -> Iterator[Path]:
    """Without looking into the trials' own folders, which hold thousands."""
    for path in folder.iterdir():
        if path.is_dir() and not _TRIAL.match(path.name):
            yield from _files(path)
        else:
            yield path


def _read_meta(path: Path) -> tuple[dict[int, str], dict[int, int]]:
    """Each trial's game, and the trial that it resumes or 0."""
    games, resumes = {}, {}
    for cells in Table(path, str(path), ("gamename", "trial_id", "load_trial")):
        if (number := cells.count("trial_id")) is not None:
            games[number] = cells.text["gamename"].removesuffix("_highscore")
            resumes[number] = cells.count("load_trial") or 0
    return games, resumes
