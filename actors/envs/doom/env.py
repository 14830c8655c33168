"""A ViZDoom scenario as a Gymnasium env."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from vizdoom import DoomGame

from playfield.actors.config import DOOM_SETTINGS, EnvConfig
from playfield.actors.envs.doom import files, scenario
from playfield.actors.envs.doom.engine import Engine
from playfield.actors.envs.interfaces import EpisodeLostError, Rules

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
        self._time_limit = game.time_limit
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
        if named := files.named(game.arguments):
            protocol["files"] = [path.name for path in named]
        if self._time_limit:
            protocol["time_limit_tics"] = self._time_limit
        settings = config.model_dump(include=set(DOOM_SETTINGS)) | {"frame_skip": skip}
        steps = math.ceil(self._episode_tics(max(game.get_episode_start_time(), 1)) / skip)
        self.rules = Rules(settings, protocol, steps or None, grayscale=True)
        self.metadata = {"render_modes": ["rgb_array"]}

    def _episode_tics(self, start: int) -> int:
        """Return the most tics of an episode that starts at this tic of the level, or 0 for any.

        The time-out counts from the start of the episode, and the time limit from the level's.
        """
        limits = [self._timeout] if self._timeout else []
        if self._time_limit:
            limits.append(max(self._time_limit - start, 1))
        return min(limits, default=0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Obs, dict[str, Any]]:
        super().reset(seed=seed)
        with self._running() as game:
            game.set_seed(int(self.np_random.integers(2**31)))
            game.new_episode()
            if game.is_episode_finished():
                raise EpisodeLostError("the scenario ended before its first step")
            self._tics, self._last_tic = 0, self._episode_tics(game.get_episode_time())
            return self._observe(game), {}

    def step(self, action: np.int64) -> tuple[Obs, float, bool, bool, dict[str, Any]]:
        tics = self._config.frames_per_step
        if self._last_tic:
            tics = min(tics, self._last_tic - self._tics)
        self._tics += tics
        with self._running() as game:
            reward = game.make_action(self._actions[action], tics)
            terminated, truncated = game.is_episode_finished(), self._tics == self._last_tic
            # A trusted script can set a time limit that the arguments do not show.
            if terminated and game.is_episode_timeout_reached() and not game.is_player_dead():
                terminated, truncated = False, True
            return self._observe(game), reward, terminated, truncated, {}

    @contextmanager
    def _running(self) -> Iterator[DoomGame]:
        try:
            if self._engine is None:
                game = scenario.load(self._config)
                game.set_episode_timeout(0)  # the engine's own leaves no last frame
                self._engine = Engine(game)
                self._engine.start(game.engine_files)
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
