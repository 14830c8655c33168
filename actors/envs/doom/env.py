"""A ViZDoom scenario is offered here as a Gymnasium env."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from typing_extensions import override
from vizdoom import DoomGame

from playfield.actors.config import DOOM_SETTINGS, EnvConfig
from playfield.actors.envs.doom import files, scenario
from playfield.actors.envs.doom.engine import Engine
from playfield.actors.envs.interfaces import EpisodeLostError, Rules

Obs = dict[str, np.ndarray]


class DoomEnv(gym.Env[Obs, np.int64]):
    """The engine starts at the first reset, and again at the reset after it was lost."""

    def __init__(self, config: EnvConfig, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"]}
        self._config = config
        self._engine: Engine | None = None
        game = scenario.load(config)
        self._actions = scenario.actions(game, config.doom_buttons)
        self._buttons = [button.name for button in game.get_available_buttons()]
        self._variables = game.get_available_game_variables()
        self._timeout = game.get_episode_timeout()
        self._time_limit = game.time_limit
        self.action_space = Discrete(len(self._actions))
        self.observation_space = self._observation_space_of(game)
        self.rules = self._rules_of(game)

    def _observation_space_of(self, game: scenario.Game) -> Dict:
        config = self._config
        screen = (game.get_screen_height(), game.get_screen_width())
        views = {"screen": Box(0, 255, (*screen, 3), np.uint8)}
        if config.doom_depth:
            views["depth"] = Box(0, 255, screen, np.uint8)
        if config.doom_labels:
            views["labels"] = Box(0, 255, config.frame_shape, np.uint8)
        if self._variables:
            views["variables"] = Box(-np.inf, np.inf, (len(self._variables),))
        return Dict(list(views.items()))

    def _rules_of(self, game: scenario.Game) -> Rules:
        config = self._config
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
        tics = self._episode_tics(start=max(game.get_episode_start_time(), 1))
        step_limit = math.ceil(tics / skip) if tics else None
        return Rules(settings, protocol, step_limit, grayscale=True)

    def _episode_tics(self, start: int) -> int:
        """Return the most tics of an episode that starts at this tic of the level, or 0 for any.

        The time-out counts from the start of the episode, and the time limit from the level's.
        """
        limits = [self._timeout] if self._timeout else []
        if self._time_limit:
            limits.append(max(self._time_limit - start, 1))
        return min(limits, default=0)

    @override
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
            self._last_tic = self._episode_tics(game.get_episode_time())
            return self._observe(game), {}

    @override
    def step(self, action: np.int64) -> tuple[Obs, float, bool, bool, dict[str, Any]]:
        tics = self._config.frames_per_step
        if self._last_tic:
            tics = min(tics, self._last_tic - self._tics)
        self._tics += tics
        with self._running() as game:
            reward = game.make_action(self._actions[action], tics)
            terminated = game.is_episode_finished()
            truncated = self._tics == self._last_tic
            # A trusted script can set a time limit that the arguments do not show.
            if terminated and game.is_episode_timeout_reached() and not game.is_player_dead():
                terminated = False
                truncated = True
            return self._observe(game), reward, terminated, truncated, {}

    @contextmanager
    def _running(self) -> Iterator[DoomGame]:
        """Yield the running game, and start its engine first if there is none."""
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
        state = game.get_state()
        if state is not None:
            self._images: dict[str, Any] = {"screen": state.screen_buffer}
            if self._config.doom_depth:
                self._images["depth"] = state.depth_buffer
            if self._config.doom_labels:  # a blend of two labels would be a third
                labels: Any = state.labels_buffer
                size = self._config.frame_shape[::-1]
                self._images["labels"] = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST)
        obs = dict(self._images)
        if self._variables:
            values = [game.get_game_variable(each) for each in self._variables]
            obs["variables"] = np.array(values, np.float32)
        return obs

    def get_action_meanings(self) -> list[str]:
        """Return the buttons that each action presses."""
        meanings = []
        for action in self._actions:
            values = zip(self._buttons, action, strict=True)
            pressed = [_press_name(button, value) for button, value in values if value]
            meanings.append(" ".join(sorted(pressed)))
        return meanings

    @override
    def render(self) -> Any:
        return self._images["screen"]

    @override
    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None


def _press_name(button: str, value: float) -> str:
    """Return a button's name, which for an analog one shows its direction."""
    if "LEFT_RIGHT" in button:
        return button.replace("LEFT_RIGHT_DELTA", "RIGHT" if value > 0 else "LEFT")
    return f"-{button}" if value < 0 else button
