"""The user's `wrapper` goes between two layers of ours, which keep the env's own rules in force.

From the outside in, the layers are `Wrapped`, the user's wrappers, `_Base` and the env.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, SupportsFloat

import gymnasium as gym
from typing_extensions import override

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import EpisodeLostError, rules_of
from playfield.replay.common import plugins
from playfield.replay.common.errors import PluginError

Env = gym.Env[Any, Any]
Wrapper = gym.Wrapper[Any, Any, Any, Any]
Transition = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def with_wrapper(config: EnvConfig, env: Env) -> Env:
    """Return the env inside the config's wrapper, if it has one. If that fails, close the env."""
    if config.wrapper is None:
        return env
    with ExitStack() as on_failure, plugins.blaming("wrapper", config.wrapper):
        on_failure.callback(env.close)
        base = _Base(env)
        outer = plugins.load("wrapper", config.wrapper, config.code)(base)
        if outer is not base and not any(layer is base for layer in wrappers_of(outer)):
            raise PluginError(
                f"wrapper = {config.wrapper!r} should return a gymnasium.Wrapper around the env "
                f"that it is given, and not {outer}"
            )
        wrapped = Wrapped(outer, base)
        on_failure.pop_all()
    return wrapped


def wrappers_of(env: Env) -> Iterator[Wrapper]:
    """Yield the env's wrappers, from the outermost to the innermost."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


class _Base(Wrapper):
    """This layer notes what the env itself did, which the wrappers above it may hide."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._score_key = env.metadata.get("score_key")
        self.score_info: dict[str, Any] = {}  # the entry of the latest `info` with the score
        self.error: BaseException | None = None

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.score_info = {}
        try:
            return self.env.reset(seed=seed, options=options)
        except BaseException as error:
            self.error = error
            raise

    @override
    def step(self, action: Any) -> Transition:
        try:
            transition = self.env.step(action)
            if self._score_key:
                self.score_info = {self._score_key: transition[4][self._score_key]}
        except BaseException as error:
            self.error = error
            raise
        return transition


class Wrapped(Wrapper):
    """This layer offers the env's rules, metadata and score, even if a wrapper has dropped them."""

    def __init__(self, outer: Env, base: _Base) -> None:
        super().__init__(outer)
        self._base = base
        self.rules = rules_of(base.env)
        self.metadata = base.env.metadata | outer.metadata

    @override
    def step(self, action: Any) -> Transition:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, self._base.score_info | info

    def step_limits(self) -> list[int | None]:
        """Return the env's own limit and the wrappers', each of which ends an episode."""
        specs = (self._base.spec, self.spec)
        return [spec.max_episode_steps for spec in specs if spec]

    def changes_actions(self) -> bool:
        """Return whether an action may mean something else here than to the env."""
        for layer in wrappers_of(self.env):
            if layer is self._base:
                break
            if isinstance(layer, gym.ActionWrapper):
                return True
        return self.action_space != self._base.action_space

    def is_at_fault(self, error: BaseException) -> bool:
        """Return whether this error came from the wrappers, or from what they returned."""
        return error is not self._base.error and not isinstance(error, EpisodeLostError)
