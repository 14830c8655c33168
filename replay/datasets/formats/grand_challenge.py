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
from playfield.replay.datasets.formats.tables import Table

GAMES = {
    "spaceinvaders": "space_invaders",
    "qbert": "qbert",
    "mspacman": "ms_pacman",
    "pinball": "video_pinball",
    "revenge": "montezuma_revenge",
}
_COLUMNS = "frame", "reward", "score", "terminal", "action"


def entries_of(source: Path, asked: str | None) -> Callable[[PurePosixPath], bool]:
    """Picks one game's files. A second game is refused as soon as it shows, not hours later."""
    found: set[str] = set()

    def wanted(entry: PurePosixPath) -> bool:
        game = next((GAMES[part] for part in map(str.lower, entry.parts) if part in GAMES), None)
        if game and not asked:
            found.add(game)
            choose_game(source, found, None)
        return game is not None and asked in (game, None)

    return wanted


@dataclass(frozen=True)
class Trajectory:
    table: Path
    shown: str
    screens: Path | None

    def read(self, converter: Converter, scratch: Path) -> tuple[list[Episode], Skipped]:
        if not (screens := screens_in(self.screens) if self.screens else {}):
            return [], Skipped(["trajectories with no screenshots"])
        rows = []
        for cells in Table(self.table, self.shown, _COLUMNS):
            if (frame := cells.count("frame")) is None:
                raise InputError(f"{cells.where}: the frame's number is missing")
            values = cells.number("reward") or 0, cells.number("score")
            over = bool(cells.count("terminal", 2))
            rows.append(Row(frame, cells.count("action", ACTIONS), *values, over))
        rows.sort(key=lambda row: row.frame)  # a spreadsheet may have sorted them otherwise
        # Releases number their screenshots from 0 or from 1.
        if rows and abs(shift := rows[0].frame - min(screens)) == 1:
            screens = {number + shift: path for number, path in screens.items()}
        converter = replace(converter, recolor=from_javatari)
        return converter.episodes(self.table.stem, self.table.stem, rows, screens)


def find(source: Path, folder: Path, asked: str | None) -> tuple[str, list[Trajectory], Skipped]:
    """The game, its trajectories in order, and what is left. `folder` is `source`, unpacked."""
    roots = [folder, *(each for each in folder.iterdir() if each.is_dir())]
    root = next((each for each in roots if "trajectories" in _inside(each)), folder)
    tables, screens = (_inside(_inside(root).get(name)) for name in ("trajectories", "screens"))
    if not (found := {GAMES[name]: name for name in tables if name in GAMES}):
        games = [name for name, game in GAMES.items() if asked in (game, None)] or GAMES
        raise InputError(f"{source} has no trajectories/GAME for {', '.join(games)}")
    game = choose_game(source, set(found), asked)
    shots, files = _inside(screens.get(found[game])), _inside(tables[found[game]])
    matches = [m for name in sorted(files) if (m := re.fullmatch(r"(\d+)\.(txt|csv)", name))]
    numbered = {int(match[1]): files[match[0]] for match in matches}  # a .txt comes last, and wins
    orphans = {int(name) for name in shots if name.isdecimal()} - numbered.keys()
    skipped = {
        "second tables": len(matches) - len(numbered),
        "trajectories with no table": len(orphans),
    }
    return (
        game,
        [
            Trajectory(path, str(source / path.relative_to(folder)), shots.get(path.stem))
            for _, path in sorted(numbered.items())
        ],
        Skipped(skipped),
    )


def _inside(folder: Path | None) -> dict[str, Path]:
    is_there = folder and folder.is_dir()
    return {path.name.lower(): path for path in folder.iterdir()} if folder and is_there else {}
