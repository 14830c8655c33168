"""Three scripted players of Space Invaders make a dataset of episodes with no labels.

Each reads the screen as an agent does, and has its own way to move. Its skill, which is drawn anew
for each episode, is the chance that it fires in a step.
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
from playfield.replay.datasets.dataset import DatasetFolder
from playfield.replay.datasets.episode import Episode, EpisodeBuilder, counted
from playfield.replay.spec import LUMA, ObsSpec

STEPS = 80_000
SIDE = 84
LEFT_WALL, RIGHT_WALL = 21, 62  # the ship's column
_SKILLS = 0.01, 0.1  # the lowest and the highest
_SLIPS = 0.03  # the share of moves that are random
_EPISODES_PER_ENV = 4  # an emulator takes as long to start as half an episode does to play
_MOVES = {-1: "LEFT", 0: "", 1: "RIGHT"}


def grey(spec: ObsSpec, frames: np.ndarray) -> np.ndarray:
    """Turn frames (..., bytes) into grey screens (..., 84, 84)."""
    screen = spec.unpack(frames)["screen"]
    luma = [1] if screen.shape[-3] == 1 else LUMA
    return np.asarray(np.einsum("...chw,c->...hw", screen, np.array(luma, np.float32)))


def ship_column(screen: np.ndarray) -> int | None:
    """Return the column of the ship's centre, or None while it blinks."""
    # The count of lives is drawn in the ship's rows, and is brighter.
    is_bright = screen[74:78].max(0) > 105
    is_near_lives = np.convolve(is_bright, np.ones(7), "same") > 0
    row = np.where(is_near_lives, 0, screen[77])
    brightness = np.convolve(row, np.ones(3), "same")
    return int(brightness.argmax()) if brightness.max() > 240 else None


class Ship:
    """The ship has a method for each player, which says which way to push the stick: -1, 0 or 1."""

    def __init__(self) -> None:
        self.column = LEFT_WALL
        self.heading = 1

    def sweeper(self, screen: np.ndarray) -> int:
        """Go from wall to wall."""
        if not LEFT_WALL < self.column < RIGHT_WALL:
            self.heading = 1 if self.column <= LEFT_WALL else -1
        return self.heading

    def flanker(self, screen: np.ndarray) -> int:
        """Keep under the invaders' right flank, and stand still once there."""
        columns = np.flatnonzero((screen[10:62] > 90).sum(0) >= 2)
        gap = min(columns[-1] - 2, RIGHT_WALL) - self.column if len(columns) else 0
        return int(np.sign(gap)) if abs(gap) > 2 else 0

    def camper(self, screen: np.ndarray) -> int:
        """Lean on the left wall."""
        return -1


PLAYERS = {each.__name__: each for each in (Ship.sweeper, Ship.flanker, Ship.camper)}


def play(envs: Envs, player: str, skill: float, rng: np.random.Generator) -> Episode:
    """Play one episode as this player, in the only env of `envs`."""
    numbers = {name: number for number, name in enumerate(envs.spec.action_names)}
    step = envs.step(np.zeros(1, np.int64))
    ship = Ship()
    tape = EpisodeBuilder(step.frame[0], knows_lives=True)
    while not (step.terminated[0] or step.truncated[0]):
        screen = grey(envs.spec.obs, step.frame[0])
        ship.column = ship_column(screen) or ship.column
        move = int(rng.integers(-1, 2)) if rng.random() < _SLIPS else PLAYERS[player](ship, screen)
        trigger = "FIRE" if rng.random() < skill else ""
        name = _MOVES[move] + trigger
        action = numbers[name or "NOOP"]
        step = envs.step(np.array([action]))
        tape.add(action, float(step.reward[0]), step.frame[0], bool(step.life_lost[0]))
    return tape.finish(bool(step.terminated[0]), float(step.score[0]))


def record(config: StylesConfig, path: Path, console: Console) -> None:
    """Write the scripted players' dataset at `path`. Who played each episode goes beside it, in
    `players.csv`, which no run reads."""
    if game_of(config.env) != "space_invaders" or config.frame_shape != (SIDE, SIDE):
        raise InputError(
            f"give --dataset: the scripted players know only Space Invaders, {SIDE} pixels a side"
        )
    total = config.source_steps or STEPS
    lines = ["episode,player,skill"]
    console.print(
        f"No --dataset was given, so three scripted players ({', '.join(PLAYERS)}) first play "
        f"{total:,} steps of {config.env}, into {path}"
    )

    def play_in_one_env(number: int) -> list[tuple[str, float, Episode]]:
        seed = seeds.derive(config.seed, "demonstrations", number)
        rng = np.random.default_rng(seed)
        players = rng.choice(list(PLAYERS), _EPISODES_PER_ENV).tolist()
        skills = rng.uniform(*_SKILLS, _EPISODES_PER_ENV).tolist()
        cast = zip(players, skills, strict=True)
        with closing(make_envs(config, [seed])) as envs:
            return [(player, skill, play(envs, player, skill, rng)) for player, skill in cast]

    def episodes() -> Iterator[Episode]:
        threads = min(os.cpu_count() or 1, 8)
        played = chain.from_iterable(prefetch(count(), play_in_one_env, threads - 1, threads))
        steps = 0
        for number, (player, skill, episode) in enumerate(played):
            lines.append(f"{number},{player},{skill:.3f}")
            yield episode
            steps += len(episode.actions)
            if steps >= total:
                return

    header = header_of(config, probe(config)[0], f"three scripted players, seed {config.seed}")
    with whole_folder(path) as folder, console.bar("steps", total) as advance:
        DatasetFolder.create(folder, header).add_all(counted(episodes(), advance))
    write_atomically(path.with_name("players.csv"), "\n".join([*lines, ""]).encode())
