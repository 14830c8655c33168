"""A ViZDoom scenario as a Gymnasium env."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from vizdoom import DoomGame

from actors.config import DOOM_SETTINGS, EnvConfig
from actors.doom import scenario
from actors.doom.engine import Engine
from actors.interfaces import EpisodeLostError, Rules

Obs = dict[str, np.ndarray]


class DoomEnv(gym.Env[Obs, np.int64]):
    """The engine starts at the first reset, and again at the reset after it was lost."""

    def __init__(self, config: EnvConfig, render_mode: str | None = None) -> None:
        self._config, self.render_mode = config, render_mode
        self._engine: Engine | None = None
        game = scenario.load(config)
        self._actions = scenario.actions(game, config.doom_buttons)
        self._buttons = [button.name for button in game.get_available_buttons()]
        self._variables = game.get_available_game_variables()
        self._timeout = game.get_episode_timeout()
        self.action_space = Discrete(len(self._actions))

        screen = (game.get_screen_height(), game.get_screen_width())
        views = {"screen": Box(0, 255, (*screen, 3), np.uint8)}
        if config.doom_depth:
            views["depth"] = Box(0, 255, screen, np.uint8)
        if config.doom_labels:
            views["labels"] = Box(0, 255, config.frame_shape, np.uint8)
        if self._variables:
            views["variables"] = Box(-np.inf, np.inf, (len(self._variables),))
        self.observation_space = Dict(list(views.items()))
        skip = config.frames_per_step
        protocol: dict[str, Any] = {"frame_skip": skip, "timeout_tics": self._timeout}
        protocol |= config.model_dump(include={"doom_resolution", "doom_buttons"})
        protocol["buttons"] = self._buttons
        protocol["variables"] = [variable.name for variable in self._variables]
        settings = config.model_dump(include=set(DOOM_SETTINGS)) | {"frame_skip": skip}
        self.rules = Rules(settings, protocol, -(-self._timeout // skip) or None, grayscale=True)
        self.metadata = {"render_modes": ["rgb_array"]}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Obs, dict[str, Any]]:
        super().reset(seed=seed)
        with self._running() as game:
            game.set_seed(int(self.np_random.integers(2**31)))
            game.new_episode()
            if game.is_episode_finished():
                raise EpisodeLostError("the scenario ended before its first step")
            self._tics = 0
            return self._observe(game), {}

    def step(self, action: np.int64) -> tuple[Obs, float, bool, bool, dict[str, Any]]:
        tics = self._config.frames_per_step
        if self._timeout:
            tics = min(tics, self._timeout - self._tics)
        self._tics += tics
        with self._running() as game:
            reward = game.make_action(self._actions[action], tics)
            over = game.is_episode_finished()
            return self._observe(game), reward, over, self._tics == self._timeout, {}

    @contextmanager
    def _running(self) -> Iterator[DoomGame]:
        try:
            if self._engine is None:
                game = scenario.load(self._config)
                game.set_episode_timeout(0)  # the engine's own leaves no last frame
                self._engine = Engine(game)
                self._engine.start()
            with self._engine.watched():
                yield self._engine.game
        except EpisodeLostError:
            self.close()
            raise

    def _observe(self, game: DoomGame) -> Obs:
        # Game over has no screen. Nothing bootstraps from it, so the one before stands in.
        if (state := game.get_state()) is not None:
            self._images: dict[str, Any] = {"screen": state.screen_buffer}
            if self._config.doom_depth:
                self._images["depth"] = state.depth_buffer
            if self._config.doom_labels:  # a blend of two labels would be a third
                labels: Any = state.labels_buffer
                size = self._config.frame_shape[::-1]
                self._images["labels"] = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST)
        values = np.array([game.get_game_variable(each) for each in self._variables], np.float32)
        return self._images | ({"variables": values} if self._variables else {})

    def get_action_meanings(self) -> list[str]:
        """The buttons of each action. An analog one is named by its direction."""

        def name(button: str, value: float) -> str:
            if "LEFT_RIGHT" in button:
                return button.replace("LEFT_RIGHT_DELTA", "RIGHT" if value > 0 else "LEFT")
            return "-" * (value < 0) + button

        pressed = (zip(self._buttons, action, strict=True) for action in self._actions)
        return [" ".join(sorted(name(*each) for each in own if each[1])) for own in pressed]

    def render(self) -> Any:
        return self._images["screen"]

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None
