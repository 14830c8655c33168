"""Any Gymnasium env with discrete actions is played here, one env at a time."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from typing_extensions import override

from playfield.actors.config import MAX_ACTIONS, EnvConfig
from playfield.actors.envs.in_force import describe_env
from playfield.actors.envs.info import numbers_in
from playfield.actors.envs.interfaces import Envs, EpisodeLostError, Step, rules_of
from playfield.actors.envs.views import Observer
from playfield.actors.envs.working_folder import envs_own_folder
from playfield.actors.envs.wrapping import Wrapped
from playfield.actors.seeds import derive
from playfield.actors.video.film import as_picture
from playfield.replay.common.errors import InputError, PlayfieldError, PluginError, describe

Env = gym.Env[Any, Any]
MAX_LOSSES_IN_A_ROW = 10  # of one env, with neither a whole episode nor a long one between them
LONG_EPISODE_STEPS = 250
RETRY_SECONDS = 0.005  # doubles with each loss, since a simulator may take a moment to come back

# One env's views, reward and score, whether it terminated or was truncated, and its info.
Outcome = tuple[list[np.ndarray], float, float, bool, bool, object]


class GymEnvs(Envs):
    """This batch steps its envs in turn. One that raises loses its episode and is made anew.

    `observation_space`, `action_space` and `rules` are those of one env, as `make` returns it.
    Without `forgives_wrapper`, a fault of the user's wrapper is raised at once.
    """

    def __init__(
        self, config: EnvConfig, make: Callable[..., Env], seeds: Sequence[int], film: bool
    ) -> None:
        count = len(seeds)
        self._make = make
        self._envs: list[Env | None] = [None] * count
        self._wrapper = config.wrapper
        self._renders = False  # whether the first env is filmed
        self._always_draws = "render_mode" in config.keywords
        self._seeds = list(seeds)
        self._next_seeds: list[int | None] = list(seeds)
        self._rebuilds = 0
        self._ended = np.ones(count, bool)
        self._lengths = np.zeros(count, np.int64)
        self._lives = np.zeros(count, np.int64)
        self._losses = np.zeros(count, np.int64)
        self._scores = np.zeros(count)
        self.last_fault = ""
        self.forgives_wrapper = True
        with ExitStack() as on_failure, self._calling_envs():
            on_failure.callback(self.close)
            try:
                self._make_all(config, film)
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                raise InputError(f"cannot make {config.env}: {describe(error)}") from error
            on_failure.pop_all()

    @override
    def step(self, actions: np.ndarray) -> Step:
        count = len(self._envs)
        first = self._ended.copy()
        reward = np.zeros(count)
        score = np.zeros(count)
        terminated = np.zeros(count, bool)
        truncated = np.zeros(count, bool)
        infos: list[object] = [None] * count
        views_by_env = []
        with self._calling_envs():
            for i in range(count):
                outcome = None if first[i] else self._try_step(i, int(actions[i]))
                if outcome is None:
                    first[i] = True
                    views = self._begin_episode(i)
                else:
                    views, reward[i], score[i], terminated[i], truncated[i], infos[i] = outcome
                views_by_env.append(views)
            life_lost = self._lives_lost() & ~first
        frame = self._observer.pack(views_by_env)
        self._lengths = np.where(first, 0, self._lengths + 1)
        truncated = (truncated | (self._lengths >= self._limit)) & ~terminated
        self._ended = terminated | truncated
        self._scores = score
        self._filmed_frame = frame[0]
        self._losses[self._ended | (self._lengths >= LONG_EPISODE_STEPS)] = 0
        final_info = np.empty(count, object)
        for ended in np.flatnonzero(self._ended):
            final_info[ended] = numbers_in(infos[ended])
        return Step(frame, reward, score, first, terminated, truncated, life_lost, final_info)

    @override
    def restart(self) -> None:
        self._ended = np.ones_like(self._ended)

    @override
    def reseed(self, seeds: Sequence[int]) -> None:
        self._seeds = list(seeds)
        self._next_seeds = list(seeds)
        self._rebuilds = 0
        self.restart()

    @override
    def render(self) -> np.ndarray:
        with self._calling_envs():
            drawn: Any = self._env(0).render() if self._renders else None
        if drawn is not None:
            return as_picture(drawn)
        view = next((view for view in self.spec.obs.views if view.is_image), None)
        if view is None:
            raise InputError("the env has neither images nor an rgb_array render mode")
        image = self.spec.obs.unpack(self._filmed_frame)[view.name]
        if view.binary:
            image = image.astype(bool)
        is_rgb = len(image) == 3
        return as_picture(np.moveaxis(image, 0, 2) if is_rgb else image[-1])

    @override
    def close(self) -> None:
        with envs_own_folder():
            for i in range(len(self._envs)):
                self._discard(i)

    def _make_all(self, config: EnvConfig, film: bool) -> None:
        first_env = self._env(0)
        self._describe(config, first_env)
        if film and "rgb_array" in first_env.metadata.get("render_modes", ()):
            self._remake_for_filming()
        for i in range(len(self._envs)):
            self._env(i)

    def _env(self, i: int) -> Env:
        """Return env `i`, which is made if it is new or has been discarded."""
        env = self._envs[i]
        if env is None:
            options = {"render_mode": "rgb_array"} if self._renders and i == 0 else {}
            env = self._make(**options)
            self._envs[i] = env
        return env

    def _remake_for_filming(self) -> None:
        self._discard(0)
        self._renders = True
        try:
            with _without_a_display():
                self._env(0)
        except TypeError:  # its factory takes no render mode, so its first image is filmed
            self._renders = False

    def _describe(self, config: EnvConfig, env: Env) -> None:
        self.observation_space = env.observation_space
        self.action_space = _discrete_actions(config, env)
        self.rules = rules_of(env)
        self._first_action = int(self.action_space.start)
        self._observer = Observer(env.observation_space, config, self.rules)
        self._score_key = env.metadata.get("score_key")
        self._limit = config.step_limit(*_step_limits(env), self.rules.step_limit)
        rules = self.rules
        if self._score_key:
            rules = replace(rules, protocol=rules.protocol | {"score": self._score_key})
        num_actions = int(self.action_space.n)
        self.spec = describe_env(
            config,
            rules,
            self._observer.spec,
            self._observer.settings,
            num_actions,
            _action_names(env, num_actions),
            self._limit,
        )

    def _calling_envs(self) -> AbstractContextManager[None]:
        """Return the context in which the envs' own code runs."""
        if self._renders or self._always_draws:
            return _in_own_folder_without_a_display()
        return envs_own_folder()

    def _begin_episode(self, i: int) -> list[np.ndarray]:
        """Reset env `i`, as often as that takes, and return its views."""
        while True:
            try:
                obs, _ = self._env(i).reset(seed=self._next_seeds[i])
                self._next_seeds[i] = None
                return self._observer.read(obs)
            except BaseException as error:  # asyncio's CancelledError is no Exception
                self._recover(i, error, wait=True)

    def _try_step(self, i: int, action: int) -> Outcome | None:
        """Step env `i`, and return None if its episode is lost."""
        try:
            obs, reward, terminated, truncated, info = self._env(i).step(
                action + self._first_action
            )
            reward = np.asarray(reward, float).item()
            score = float(info[self._score_key]) if self._score_key else self._scores[i] + reward
            if not math.isfinite(reward + score):
                raise PlayfieldError("the env returned a reward or score that is not finite")
            return self._observer.read(obs), reward, score, bool(terminated), bool(truncated), info
        except BaseException as error:
            self._recover(i, error, wait=False)
            return None

    def _lives_lost(self) -> np.ndarray:
        before = self._lives
        if self.rules.is_atari:
            games: list[Any] = [self._env(i).unwrapped for i in range(len(before))]
            self._lives = np.array([game.ale.lives() for game in games])
        return self._lives < before

    def _recover(self, i: int, error: BaseException, wait: bool) -> None:
        """Get env `i` ready for a new episode, or raise if that could not help."""
        if not self.forgives_wrapper:
            self._blame_wrapper(i, error)
        if isinstance(error, InputError | KeyboardInterrupt):
            raise error
        if isinstance(error, SystemExit):  # which would otherwise pass for a finished run
            raise PlayfieldError(f"the env tried to exit: {describe(error)}") from error
        restarts_itself = isinstance(error, EpisodeLostError)
        self.last_fault = str(error) if restarts_itself else f"the env failed: {describe(error)}"
        self._losses[i] += 1
        if self._losses[i] >= MAX_LOSSES_IN_A_ROW:
            under = f", under wrapper = {self._wrapper!r}" if self._wrapper else ""
            raise PlayfieldError(
                f"{self.last_fault} ({MAX_LOSSES_IN_A_ROW} episodes in a row{under})"
            ) from error
        if restarts_itself:
            return
        self._discard(i)
        self._rebuilds += 1
        self._next_seeds[i] = derive(self._seeds[i], "rebuilt env", self._rebuilds)
        if wait:
            time.sleep(RETRY_SECONDS * 2 ** self._losses[i])

    def _blame_wrapper(self, i: int, error: BaseException) -> None:
        env = self._envs[i]
        is_fault = not isinstance(error, KeyboardInterrupt)
        if is_fault and isinstance(env, Wrapped) and env.is_at_fault(error):
            raise PluginError(f"wrapper = {self._wrapper!r} failed: {describe(error)}") from error

    def _discard(self, i: int) -> None:
        env = self._envs[i]
        self._envs[i] = None
        if env is not None:
            with suppress(Exception, SystemExit):  # it may be broken, and the others must close
                env.close()


def _discrete_actions(config: EnvConfig, env: Env) -> "spaces.Discrete[Any]":
    """Return the env's action space, and refuse one of any other kind."""
    actions = env.action_space
    if not isinstance(actions, spaces.Discrete) or int(actions.n) > MAX_ACTIONS:
        kind = "continuous actions" if isinstance(actions, spaces.Box) else "actions"
        raise InputError(
            f"{config.env} has {kind} {actions}; only Discrete actions are supported, "
            f"up to {MAX_ACTIONS:,}"
        )
    return actions


def _step_limits(env: Env) -> list[int | None]:
    if isinstance(env, Wrapped):
        return env.step_limits()
    return [env.spec.max_episode_steps] if env.spec else []


def _action_names(env: Env, num_actions: int) -> tuple[str, ...]:
    """Return the env's names for its actions, unless a wrapper has changed the actions."""
    if isinstance(env, Wrapped) and env.changes_actions():
        return ()
    get_names = getattr(env.unwrapped, "get_action_meanings", None)
    names = tuple(get_names()) if get_names else ()
    return names if len(names) == num_actions else ()


@contextmanager
def _in_own_folder_without_a_display() -> Iterator[None]:
    with envs_own_folder(), _without_a_display():
        yield


@contextmanager
def _without_a_display() -> Iterator[None]:
    """Keep pygame from complaining on a server. Some envs draw nothing under the `dummy` video
    driver, so it gets one that draws in memory."""
    drivers = {"SDL_AUDIODRIVER": "dummy", "SDL_VIDEODRIVER": "offscreen"}
    added = {name: driver for name, driver in drivers.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
