"""Games that ALE's vector env cannot make (modes, factories, wrappers) get the protocol here.

It goes directly around the emulator, beneath the user's wrappers, so that those see whole steps.
With the same seed, an episode here has the frames that it has in the vector env.
"""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import cached_property
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.env import AtariEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from typing_extensions import override

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari.protocol import AtariProtocol, unwrapped_reward
from playfield.actors.envs.interfaces import Rules
from playfield.actors.envs.views import atari_gray
from playfield.actors.envs.wrapping import with_wrapper, wrappers_of
from playfield.replay.common import plugins

Env = gym.Env[Any, Any]
Wrapper = gym.Wrapper[Any, Any, Any, Any]
_PLAIN_WRAPPERS = (OrderEnforcing, PassiveEnvChecker, TimeLimit)  # which `gym.make` adds

ALEInterface.setLoggerMode(LoggerMode.Error)  # or the first emulator greets on stderr


class Maker:
    """A maker makes an env, and gives it the protocol if it turns out to be an Atari game."""

    def __init__(self, config: EnvConfig, make: Callable[..., Env]) -> None:
        self._config = config
        self._make = make

    def __call__(self, **options: Any) -> Env:
        """Return a new env, which is made with these options and is inside the user's wrapper."""
        env = self._make(**options)
        game = env.unwrapped
        if not isinstance(game, AtariEnv) or game.continuous:
            return with_wrapper(self._config, env)
        wrappers = list(wrappers_of(env))
        names = tuple(
            type(each).__name__ for each in wrappers if not isinstance(each, _PLAIN_WRAPPERS)
        )
        is_wrapped = len(names) > 0 or self._config.wrapper is not None
        repeats, random_start = self._habits if is_wrapped else (1, False)
        protocol = AtariProtocol.of(self._config, _options(game), repeats, random_start, names)
        stepper = Stepper(game, protocol, self._config.grayscale is not False)
        if wrappers:
            wrappers[-1].env = stepper
        else:
            env = stepper
        return with_wrapper(self._config, AtariGame(env, protocol.rules(self._config)))

    @cached_property
    def _habits(self) -> tuple[int, bool]:
        """Return how often the wrappers repeat an action, and whether they start at random.

        Every library has its own classes for these, so a spare env is watched.
        """
        config = self._config
        spare = self._make()
        game: Any = spare.unwrapped
        if AtariProtocol.of(config, _options(game)).all_actions:
            _allow_all_actions(game)
        blaming = plugins.blaming("wrapper", config.wrapper) if config.wrapper else nullcontext()
        with closing(with_wrapper(config, spare)) as env, blaming:
            game._frameskip = 1
            starts = []
            for seed in (0, None, None, None):
                env.reset(seed=seed)
                starts.append(game.ale.getEpisodeFrameNumber())
            env.step(int(getattr(env.action_space, "start", 0)))
            frames = game.ale.getEpisodeFrameNumber() - starts[-1]
        return max(1, frames), len(set(starts)) > 1


class AtariGame(Wrapper):
    """This wrapper tells the batch of envs the game's rules."""

    def __init__(self, env: Env, rules: Rules) -> None:
        super().__init__(env)
        self.rules = rules


class Stepper(Wrapper):
    """A stepper starts episodes and repeats actions as ALE's vector env does, at full size."""

    def __init__(self, game: AtariEnv, protocol: AtariProtocol, grayscale: bool) -> None:
        super().__init__(game)
        self._game = game
        self._protocol = protocol
        self._grayscale = grayscale
        # AtariEnv takes these only when it is made, and someone else has made it.
        game._frameskip = 1
        if protocol.all_actions:
            _allow_all_actions(game)
        game.ale.setInt("max_num_frames_per_episode", 0)  # steps are counted in its place
        self._noops = np.random.RandomState()
        self._score = 0.0
        self._last: Any = None  # the last two screens of a step
        self._before_last: Any = None

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        game = self._game
        if seed is not None:
            game.seed_game(seed)
            game.ale.setInt("random_seed", seed)  # as it is, where Gymnasium's env would hash it
            game.load_game()
            self._noops.seed(seed)
        obs, info = game.reset(options=options)
        for action in self._protocol.opening_actions(self._noops, game._action_set):
            if action in game._action_set:
                obs, _, _, _, info = game.step(game._action_set.index(action))
            else:
                game.ale.act(action)
            if game.ale.game_over():
                obs, info = game.reset(options=options)
        self._last = obs
        self._before_last = None
        self._score = 0.0
        return _copy(obs), dict(info)

    @override
    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for left in reversed(range(self._protocol.frame_skip)):
            obs, reward, terminated, truncated, info = self._game.step(action)
            total += reward
            if terminated or truncated:  # the vector env does not look at this last screen
                break
            if left == 1:
                self._before_last = obs
            elif left == 0:
                self._last = obs
        if self._protocol.max_pool and self._before_last is not None:
            self._last = self._pooled(self._last, self._before_last)
        total = unwrapped_reward(total, self._score)
        self._score += total
        return _copy(self._last), total, terminated, truncated, dict(info)

    def _pooled(self, last: Any, before: Any) -> Any:
        """Return the brighter of two screens at each pixel."""
        if isinstance(last, dict):  # the screen comes with the sound
            return last | {"image": self._pooled(last["image"], before["image"])}
        if last.ndim == 1:  # the RAM
            return last
        if last.ndim == 2 or not self._grayscale:
            return np.maximum(last, before)
        import cv2

        # Whole pixels are taken, so that turning grey later gives the maximum of the two greys.
        brighter = atari_gray(before) > atari_gray(last)
        return cv2.copyTo(before, brighter.view(np.uint8), last.copy())


def _copy(obs: Any) -> Any:
    """Return a copy, since a wrapper may draw on what it gets."""
    if isinstance(obs, dict):
        return {name: each.copy() for name, each in obs.items()}
    return obs.copy()


def _allow_all_actions(game: AtariEnv) -> None:
    game._action_set = game.ale.getLegalActionSet()
    game.action_space = gym.spaces.Discrete(len(game._action_set))


def _options(game: AtariEnv) -> dict[str, Any]:
    """Return the arguments that the game was made with."""
    return {
        "frameskip": game._frameskip,
        "mode": game._game_mode,
        "difficulty": game._game_difficulty,
        "full_action_space": len(game._action_set) > len(game.ale.getMinimalActionSet()),
        "repeat_action_probability": round(game.ale.getFloat("repeat_action_probability"), 6),
        "max_num_frames_per_episode": game.ale.getInt("max_num_frames_per_episode"),
    }
