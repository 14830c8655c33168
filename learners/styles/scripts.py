"""Three scripted players of Space Invaders, and a dataset of their games with no labels.

Each reads the screen as an agent does, and has its own way to move. Its skill, which is drawn anew
for each game, is how quick it is on the trigger: the chance that it fires in a step.
"""

import os
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, count
from pathlib import Path

import numpy as np

from playfield.actors import seeds
from playfield.actors.envs.atari.vector import game_of
from playfield.actors.envs.interfaces import Envs
from playfield.actors.envs.make import make_envs, probe
from playfield.actors.recording import header_of
from playfield.learners.core.algorithm import Console
from playfield.learners.styles.config import StylesConfig
from playfield.replay.common.errors import InputError
from playfield.replay.common.files import whole_folder, write_atomically
from playfield.replay.common.prefetch import prefetch
from playfield.replay.datasets.dataset import Dataset
from playfield.replay.datasets.episode import Episode, Tape, counted
from playfield.replay.spec import LUMA, ObsSpec

STEPS, SIDE = 80_000, 84
LEFT_WALL, RIGHT_WALL = 21, 62  # the ship's column
_SKILLS, _SLIPS = (0.01, 0.1), 0.03  # a slip is a move at random
_GAMES_PER_ENV = 4  # an emulator takes as long to start as half a game does to play
_MOVES = {-1: "LEFT", 0: "", 1: "RIGHT"}


def grey(spec: ObsSpec, frames: np.ndarray) -> np.ndarray:
    """From (..., bytes) to (..., 84, 84)."""
    screen = spec.unpack(frames)["screen"]
    luma = [1] if screen.shape[-3] == 1 else LUMA
    return np.asarray(np.einsum("...chw,c->...hw", screen, np.array(luma, np.float32)))


def ship_column(screen: np.ndarray) -> int | None:
    """None while the ship blinks. The count of lives, in the same rows, is brighter."""
    row = screen[77] * (np.convolve(screen[74:78].max(0) > 105, np.ones(7), "same") == 0)
    width = np.convolve(row, np.ones(3), "same")
    return int(width.argmax()) if width.max() > 240 else None


class Ship:
    """Each player says which way to push the stick: -1, 0 or 1."""

    def __init__(self) -> None:
        self.column, self.heading = LEFT_WALL, 1

    def sweeper(self, screen: np.ndarray) -> int:
        """Goes from wall to wall."""
        if not LEFT_WALL < self.column < RIGHT_WALL:
            self.heading = 1 if self.column <= LEFT_WALL else -1
        return self.heading

    def flanker(self, screen: np.ndarray) -> int:
        """Keeps under the invaders' right flank, and stands still once it is there."""
        columns = np.flatnonzero((screen[10:62] > 90).sum(0) >= 2)
        gap = min(columns[-1] - 2, RIGHT_WALL) - self.column if len(columns) else 0
        return int(np.sign(gap)) * (abs(gap) > 2)

    def camper(self, screen: np.ndarray) -> int:
        """Leans on the left wall."""
        return -1


PLAYERS = {each.__name__: each for each in (Ship.sweeper, Ship.flanker, Ship.camper)}


def play(envs: Envs, player: str, skill: float, rng: np.random.Generator) -> Episode:
    numbers = {name: number for number, name in enumerate(envs.spec.action_names)}
    step, ship = envs.step(np.zeros(1, np.int64)), Ship()
    tape = Tape(step.frame[0], knows_lives=True)
    while not (step.terminated[0] or step.truncated[0]):
        screen = grey(envs.spec.obs, step.frame[0])
        ship.column = ship_column(screen) or ship.column
        move = int(rng.integers(-1, 2)) if rng.random() < _SLIPS else PLAYERS[player](ship, screen)
        action = numbers[_MOVES[move] + "FIRE" * (rng.random() < skill) or "NOOP"]
        step = envs.step(np.array([action]))
        tape.add(action, float(step.reward[0]), step.frame[0], bool(step.life_lost[0]))
    return tape.finish(bool(step.terminated[0]), float(step.score[0]))


def record(config: StylesConfig, path: Path, console: Console) -> None:
    """Who played each game goes beside the dataset, in `players.csv`, which no run reads."""
    if game_of(config.env) != "space_invaders" or config.frame_shape != (SIDE, SIDE):
        raise InputError(
            f"give --dataset: the scripted players know only Space Invaders, {SIDE} pixels a side"
        )
    total, key = config.source_steps or STEPS, ["episode,player,skill"]
    console.print(
        f"No --dataset was given, so three scripted players ({', '.join(PLAYERS)}) first play "
        f"{total:,} steps of {config.env}, into {path}"
    )

    def games(number: int) -> list[tuple[str, float, Episode]]:
        seed = seeds.derive(config.seed, "demonstrations", number)
        rng = np.random.default_rng(seed)
        players = rng.choice(list(PLAYERS), _GAMES_PER_ENV).tolist()
        cast = zip(players, rng.uniform(*_SKILLS, _GAMES_PER_ENV).tolist(), strict=True)
        with closing(make_envs(config, [seed])) as envs:
            return [(player, skill, play(envs, player, skill, rng)) for player, skill in cast]

    def episodes() -> Iterator[Episode]:
        threads, steps = min(os.cpu_count() or 1, 8), 0
        for player, skill, episode in chain.from_iterable(
            prefetch(count(), games, threads - 1, threads)
        ):
            key.append(f"{len(key) - 1},{player},{skill:.3f}")
            yield episode
            if (steps := steps + len(episode.actions)) >= total:
                return

    header = header_of(config, probe(config)[0], f"three scripted players, seed {config.seed}")
    with whole_folder(path) as folder, console.bar("steps", total) as advance:
        Dataset.create(folder, header).add_all(counted(episodes(), advance))
    write_atomically(path.with_name("players.csv"), "\n".join([*key, ""]).encode())
