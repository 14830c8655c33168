"""The Atari Grand Challenge (Kurin et al. 2017): `trajectories/GAME/N.txt`, `screens/GAME/N/`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.episode import Episode
from playfield.replay.datasets.formats.human_play import (
    ACTIONS,
    Converter,
    Row,
    Skipped,
    choose_game,
    screens_in,
)
from playfield.replay.datasets.formats.palettes import from_javatari
from playfield.replay.datasets.formats.tables import Cells, Table

GAMES = {
    "spaceinvaders": "space_invaders",
    "qbert": "qbert",
    "mspacman": "ms_pacman",
    "pinball": "video_pinball",
    "revenge": "montezuma_revenge",
}
_COLUMNS = "frame", "reward", "score", "terminal", "action"


def entries_of(source: Path, asked: str | None) -> Callable[[PurePosixPath], bool]:
    """Return a test for one game's files in an archive.

    If none was `asked` for, a second game is refused as soon as it shows, not hours later.
    """
    found: set[str] = set()

    def wanted(entry: PurePosixPath) -> bool:
        games = [GAMES[part] for part in map(str.lower, entry.parts) if part in GAMES]
        if not games:
            return False
        if asked:
            return games[0] == asked
        found.add(games[0])
        choose_game(source, found, None)
        return True

    return wanted


@dataclass(frozen=True)
class Trajectory:
    """A trajectory is a table and a folder of screenshots. Errors name the table as `shown`."""

    table: Path
    shown: str
    screens: Path | None

    def read(self, converter: Converter, scratch: Path) -> tuple[list[Episode], Skipped]:
        """Return the trajectory's episodes, in ALE's colours, and what was skipped."""
        screens = screens_in(self.screens) if self.screens else {}
        if not screens:
            return [], Skipped(["trajectories with no screenshots"])
        rows = [_row(cells) for cells in Table(self.table, self.shown, _COLUMNS)]
        rows.sort(key=lambda row: row.frame)  # a spreadsheet may have sorted them otherwise
        # Releases number their screenshots from 0 or from 1.
        shift = rows[0].frame - min(screens) if rows else 0
        if abs(shift) == 1:
            screens = {number + shift: path for number, path in screens.items()}
        converter = replace(converter, recolor=from_javatari)
        return converter.episodes(self.table.stem, self.table.stem, rows, screens)


def _row(cells: Cells) -> Row:
    frame = cells.count("frame")
    if frame is None:
        raise InputError(f"{cells.where}: the frame's number is missing")
    return Row(
        frame=frame,
        reward=cells.number("reward") or 0,
        score=cells.number("score"),
        game_over=bool(cells.count("terminal", 2)),
        action=cells.count("action", ACTIONS),
    )


def find(source: Path, folder: Path, asked: str | None) -> tuple[str, list[Trajectory], Skipped]:
    """Return the game, its trajectories in order, and what was skipped.

    `folder` is `source`, unpacked.
    """
    roots = [folder, *(each for each in folder.iterdir() if each.is_dir())]
    root = next((each for each in roots if "trajectories" in _inside(each)), folder)
    top = _inside(root)
    table_folders = _inside(top.get("trajectories"))
    screen_folders = _inside(top.get("screens"))
    folder_names = {GAMES[name]: name for name in table_folders if name in GAMES}
    if not folder_names:
        games = [name for name, game in GAMES.items() if asked in (game, None)] or GAMES
        raise InputError(f"{source} has no trajectories/GAME for {', '.join(games)}")
    game = choose_game(source, set(folder_names), asked)
    screens = _inside(screen_folders.get(folder_names[game]))

    copies = []
    for name, path in sorted(_inside(table_folders[folder_names[game]]).items()):
        if match := re.fullmatch(r"(\d+)\.(txt|csv)", name):
            copies.append((int(match[1]), path))
    tables = dict(copies)  # a .txt comes last, and wins
    with_screens = {int(name) for name in screens if name.isdecimal()}
    skipped = {
        "second tables": len(copies) - len(tables),
        "trajectories with no table": len(with_screens - tables.keys()),
    }
    trajectories = [
        Trajectory(path, str(source / path.relative_to(folder)), screens.get(path.stem))
        for _, path in sorted(tables.items())
    ]
    return game, trajectories, Skipped(skipped)


def _inside(folder: Path | None) -> dict[str, Path]:
    """Return a folder's entries by their lower-case names, or none if it is missing."""
    if folder is None or not folder.is_dir():
        return {}
    return {path.name.lower(): path for path in folder.iterdir()}
