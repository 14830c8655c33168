"""Hexagon is a small game in the manner of Super Hexagon, and an example of a simulator.

Walls close in along six lanes of a spinning field. The player circles its centre, and dies when a
wall reaches it. A step stands for four frames of a game at 60 Hz.
"""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from typing_extensions import override

STEPS_PER_SECOND = 15
SIDE = 60
ZOOMS = {"screen": 1.0, "center": 2.5}  # pixels to a ring
LANES = 6
SLOTS_PER_LANE = 3  # the player moves by one slot in a step
SLOTS = LANES * SLOTS_PER_LANE
TURNS = 72  # the steps in which the field spins once
# These are distances from the centre, in rings. A wall moves by one ring in a step.
CORE = 3
PLAYER = 5
FIRST_WALL = 20
RINGS = 44
THICKNESS = 3
PATTERNS = np.array([[1, 1, 1, 1, 1, 0], [1, 1, 0, 1, 1, 0], [1, 0, 1, 0, 1, 0]], bool)
MOVES = (0, -1, 1)  # stay, left, right
Obs = dict[str, np.ndarray]


class Hexagon(gym.Env[Obs, np.int64]):
    """The player stays, or moves left or right. Death pays -1, and ends the episode."""

    # The reward says only that the episode ended, so the score is taken from `info`.
    metadata = {  # noqa: RUF012
        "render_modes": ["rgb_array"],
        "render_fps": STEPS_PER_SECOND,
        "score_key": "seconds",
    }

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(len(MOVES))
        self.observation_space = gym.spaces.Dict(
            [(name, gym.spaces.MultiBinary((SIDE, SIDE))) for name in ZOOMS]
        )

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Obs, dict[str, Any]]:
        super().reset(seed=seed)
        self.slot, self._turn = self.np_random.integers([SLOTS, TURNS]).tolist()
        self._spin = 1 if self.np_random.random() < 0.5 else -1
        self._steps = 0
        self.walls = np.zeros((RINGS + THICKNESS, LANES), bool)
        self._next_wall = FIRST_WALL
        self._build_walls()
        return self._draw(), {}

    @override
    def step(self, action: np.int64) -> tuple[Obs, float, bool, bool, dict[str, Any]]:
        slot = (self.slot + MOVES[action]) % SLOTS
        if not self.walls[PLAYER, slot // SLOTS_PER_LANE]:  # a wall's side only blocks
            self.slot = slot
        self.walls[:-1] = self.walls[1:]
        self.walls[-1] = False
        self._next_wall -= 1
        self._steps += 1
        self._build_walls()
        if self.np_random.random() < 1 / (4 * STEPS_PER_SECOND):
            self._spin = -self._spin
        self._turn = (self._turn + self._spin) % TURNS
        dead = bool(self.walls[PLAYER, self.slot // SLOTS_PER_LANE])
        reward = -1.0 if dead else 0.0
        return self._draw(), reward, dead, False, {"seconds": self._steps / STEPS_PER_SECOND}

    def _build_walls(self) -> None:
        # Half a circle takes 8 steps, so after 100 seconds some walls cannot be passed.
        gap = max(4, 12 - self._steps // (20 * STEPS_PER_SECOND))
        while self._next_wall <= RINGS:
            pattern, shift = self.np_random.integers([len(PATTERNS), LANES])
            rings = slice(self._next_wall, self._next_wall + THICKNESS)
            self.walls[rings] = np.roll(PATTERNS[pattern], shift)
            self._next_wall += THICKNESS + gap

    def _draw(self) -> Obs:
        field = self.walls.astype(np.int8)
        field[:CORE] = 1
        self._obs = dict(zip(ZOOMS, field.take(_cells()[self._turn]), strict=True))
        angle = 2 * np.pi * ((self.slot + 0.5) / SLOTS + self._turn / TURNS)
        off_middle = 2 * np.pi * (self.slot % SLOTS_PER_LANE - 1) / SLOTS
        player = (PLAYER + 0.5) / np.cos(off_middle) * np.exp(1j * angle)
        for name, zoom in ZOOMS.items():
            half = round(zoom)
            x = round(SIDE / 2 + zoom * player.real)
            y = round(SIDE / 2 + zoom * player.imag)
            self._obs[name][y - half : y + half, x - half : x + half] = 1
        return self._obs

    @override
    def render(self) -> Any:
        colours = np.array([[20, 16, 40], [255, 170, 40]], np.uint8)
        return colours[np.hstack(list(self._obs.values()))]


@cache
def _cells() -> np.ndarray:
    """Return the cell of the field that each pixel shows, as (TURNS, views, SIDE, SIDE).

    Drawing is then one lookup.
    """
    y, x = np.indices((SIDE, SIDE)) - (SIDE - 1) / 2
    spin = np.exp(-2j * np.pi * np.arange(TURNS) / TURNS)[:, None, None, None]
    points = spin * (x + 1j * y) / np.array(list(ZOOMS.values()))[:, None, None]
    lane, within = np.divmod(np.angle(points) / (2 * np.pi) * LANES, 1)
    ring = np.abs(points) * np.cos((within - 0.5) * 2 * np.pi / LANES)
    return np.asarray(ring.astype(np.intp) * LANES + lane.astype(np.intp) % LANES)
