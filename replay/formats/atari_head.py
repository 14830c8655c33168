"""Atari-HEAD (Zhang et al. 2019): for each trial a table, and screenshots in a folder or a tar."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath

from replay.episode import Episode
from replay.errors import InputError
from replay.formats.archives import unpacked
from replay.formats.human_play import ACTIONS, Converter, Row, Skipped, choose_game, screens_in
from replay.formats.tables import read_table

_TRIAL = re.compile(r"(\d+)_[a-z]+_\d+_.*\.(txt|csv)", re.I)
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
            return converter.episodes(stem, self.family, rows, screens_in(found))

    def _rows(self) -> list[Row]:
        rows: list[Row] = []
        episode = None
        for cells in read_table(self.table, self.shown, _COLUMNS):
            if not (match := re.search(r"\d+$", cells.text["frame_id"])):
                raise InputError(f"{cells.where}: frame_id should end in the frame's number")
            before, now = episode, cells.count("episode_id")
            episode = before if now is None else now
            if before not in (None, episode):
                rows[-1] = rows[-1]._replace(game_over=True)
            action, reward = cells.count("action", ACTIONS), cells.number("unclipped_reward")
            rows.append(Row(int(match[0]), action, reward or 0, cells.number("score")))
        if rows and rows[-1][1:] == (None, 0, None, False):  # a last row with no values
            rows.pop()
        return rows


def find(
    source: Path, folder: Path, games: Collection[str], asked: str | None
) -> tuple[str, list[Trial], list[str]]:
    """The game, its trials in order, and notes for the user. `folder` is `source`, unpacked."""
    matches = ((_TRIAL.fullmatch(path.name), path) for path in sorted(_files(folder), reverse=True))
    tables = {int(match[1]): path for match, path in matches if match}
    if not tables:
        raise InputError(f"{source} has no trial's table, <trial>_<subject>_<n>_<date>.txt")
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
    note = f"With no {_META}, a trial that resumes another may be held out apart from it"
    return game, trials, [] if meta else [note]


def _files(folder: Path) -> Iterator[Path]:
    """Without looking into the trials' own folders, which hold thousands."""
    for path in folder.iterdir():
        if path.is_dir() and not _TRIAL.fullmatch(f"{path.name}.txt"):
            yield from _files(path)
        else:
            yield path


def _read_meta(path: Path) -> tuple[dict[int, str], dict[int, int]]:
    """Each trial's game, and the trial that it resumes or 0."""
    games, resumes = {}, {}
    for cells in read_table(path, str(path), ("gamename", "trial_id", "load_trial")):
        if (number := cells.count("trial_id")) is not None:
            games[number] = cells.text["gamename"].removesuffix("_highscore")
            resumes[number] = cells.count("load_trial") or 0
    return games, resumes
