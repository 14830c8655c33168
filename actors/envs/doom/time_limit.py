"""The engine's own time limit leaves no last frame, so the env applies it in its place."""

from pathlib import Path

import numpy as np

from playfield.actors.envs.doom.arguments import NUMBER, Argument, without_set
from playfield.replay.common.errors import InputError

_TICS_PER_SECOND = 35
_MAX_MINUTES = 1_000_000  # more would overflow the engine's count of tics
_AVG_MINUTES = "20"
_SPELLINGS = ("+timelimit", "-timer", "-avg")


def tics(arguments: list[Argument], cfg: Path) -> int:
    """Return the tic of the level at which these arguments end it, or 0 if they do not."""
    given: dict[str, list[str]] = {name: [] for name in _SPELLINGS}
    for name, values in map(without_set, arguments):
        if name in given:
            given[name] += [_AVG_MINUTES] if name == "-avg" else values[:1]
    # The engine reads the first of a switch, after it has run every console command in order.
    by_precedence = [*given["-avg"], *given["-timer"], *reversed(given["+timelimit"])]
    minutes = by_precedence[0] if by_precedence else "0"
    if not NUMBER.fullmatch(minutes) or float(minutes) > _MAX_MINUTES:
        raise InputError(
            f"{cfg} has the time limit {minutes!r}; give up to {_MAX_MINUTES:,} minutes"
        )
    # Single precision, as in the engine, decides on which side of a tic the limit falls.
    return int(np.float32(max(float(minutes), 0)) * np.float32(_TICS_PER_SECOND) * np.float32(60))


def postponed(arguments: list[Argument], limit: int) -> list[Argument]:
    """Move the engine's limit just past the tic at which the env stops, so that there is a last
    frame. It is not removed, since a level's scripts may read it."""
    minutes = (limit + 2.5) / (_TICS_PER_SECOND * 60) if limit else 0
    later = Argument("+timelimit", (f"{minutes:.6f}",))
    return [later if without_set(each).name in _SPELLINGS else each for each in arguments]
