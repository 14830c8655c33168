"""Curiosity needs an env with game variables, and a bare host has no ViZDoom."""

from typing import Any

import gymnasium as gym
import numpy as np
from typing_extensions import override

_SIZE = 36
_STEPS = 50
Obs = dict[str, np.ndarray]


class Dot(gym.Env[Obs, np.int64]):
    """The player moves a dot along a line. Its variable is the dot's place."""

    def __init__(self) -> None:
        screen = gym.spaces.Box(0, 255, (_SIZE, _SIZE, 1), np.uint8)
        variables = gym.spaces.Box(0, _SIZE, (1,))
        self.observation_space = gym.spaces.Dict(screen=screen, variables=variables)
        self.action_space = gym.spaces.Discrete(3)
        self._place = 0

    @override
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Obs, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = int(self.np_random.integers(_SIZE))
        return self._show(), {}

    @override
    def step(self, action: np.int64) -> tuple[Obs, float, bool, bool, dict[str, Any]]:
        self._place = (self._place + int(action) - 1) % _SIZE
        return self._show(), float(self._place == 0), False, False, {}

    def _show(self) -> Obs:
        screen = np.zeros((_SIZE, _SIZE, 1), np.uint8)
        screen[:, self._place] = 255
        return {"screen": screen, "variables": np.array([self._place], np.float32)}


gym.register("Dot-v0", f"{__name__}:Dot", max_episode_steps=_STEPS)
