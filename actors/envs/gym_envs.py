"""Any Gymnasium env with discrete actions."""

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

from playfield.actors.config import MAX_ACTIONS, EnvConfig
from playfield.actors.envs.in_force import describe_env
from playfield.actors.envs.interfaces import EpisodeLostError, Rules, Step
from playfield.actors.envs.views import Observer
from playfield.actors.envs.working_folder import envs_own_folder
from playfield.actors.seeds import derive
from playfield.actors.video.film import as_picture
from playfield.replay.common.errors import InputError, PlayfieldError, describe

Env = gym.Env[Any, Any]
MAX_LOSSES_IN_A_ROW = 10  # of one env, with neither a whole episode nor a long one between them
LONG_EPISODE_STEPS = 250
RETRY_SECONDS = 0.005  # doubles with each loss, since a simulator may take a moment to come back


class GymEnvs:
    """An env that raises loses its episode and is made anew."""

    def __init__(
        self, config: EnvConfig, make: Callable[..., Env], seeds: Sequence[int], film: bool
    ) -> None:
        self._make, self._seeds = make, list(seeds)
        self._envs: list[Env | None] = [None] * len(seeds)
        self._renders = False
        self.last_fault = ""
        with ExitStack() as stack, envs_own_folder():
            stack.callback(self.close)
            try:
                self._describe(config, first := self._env(0))
                if film and "rgb_array" in first.metadata.get("render_modes", ()):
                    self._remake_for_filming()
                for i in range(len(seeds)):
                    self._env(i)
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                raise InputError(f"cannot make {config.env}: {describe(error)}") from error
            stack.pop_all()
        self._next_seeds: list[int | None] = list(seeds)
        self._ended = np.ones(len(seeds), bool)
        self._ages, self._lives, self._losses = np.zeros((3, len(seeds)), np.int64)
        self._rebuilds = 0
        self._scores = np.zeros(len(seeds))

    def _env(self, i: int) -> Env:
        if (env := self._envs[i]) is None:
            options = {"render_mode": "rgb_array"} if self._renders and i == 0 else {}
            env = self._envs[i] = self._make(**options)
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
        actions = env.action_space
        if not isinstance(actions, spaces.Discrete) or int(actions.n) > MAX_ACTIONS:
            kind = "continuous actions" if isinstance(actions, spaces.Box) else "actions"
            raise InputError(
                f"{config.env} has {kind} {actions}; only Discrete actions are supported, "
                f"up to {MAX_ACTIONS:,}"
            )
        self._first_action = int(actions.start)
        rules = getattr(env, "rules", None)
        rules = rules if isinstance(rules, Rules) else Rules()
        self._is_atari = rules.is_atari
        self._observer = observer = Observer(env.observation_space, config, rules)
        self._score_key = env.metadata.get("score_key")
        if self._score_key:
            rules = replace(rules, protocol=rules.protocol | {"score": self._score_key})
        own_limit = env.spec.max_episode_steps if env.spec else None
        self._limit = config.step_limit(own_limit, rules.step_limit)
        names = tuple(getattr(env.unwrapped, "get_action_meanings", tuple)())
        names = names if len(names) == actions.n else ()  # a wrapper has changed them
        self.spec = describe_env(
            config, rules, observer.spec, observer.settings, int(actions.n), names, self._limit
        )

    def step(self, actions: np.ndarray) -> Step:
        with self._calling_envs():
            return self._step(actions)

    def _calling_envs(self) -> AbstractContextManager[None]:
        """Return the context in which the envs' own code runs."""
        return _in_own_folder_without_a_display() if self._renders else envs_own_folder()

    def _step(self, actions: np.ndarray) -> Step:
        first, count = self._ended.copy(), len(self._envs)
        reward, score = np.zeros((2, count))
        terminated, truncated = np.zeros((2, count), bool)
        seen: list[list[np.ndarray]] = []
        for i in range(count):
            while len(seen) == i:
                try:
                    if first[i]:
                        seen.append(self._reset(i))
                    else:
                        views, outcome = self._advance(i, int(actions[i]))
                        reward[i], score[i], terminated[i], truncated[i] = outcome
                        seen.append(views)
                except (InputError, KeyboardInterrupt):
                    raise
                except SystemExit as error:  # which would otherwise pass for a finished run
                    raise PlayfieldError(f"the env tried to exit: {describe(error)}") from error
                except BaseException as error:  # asyncio's CancelledError is no Exception
                    self._recover(i, error, wait=first[i])
                    first[i] = True
        frame = self._observer.pack(seen)
        self._ages = np.where(first, 0, self._ages + 1)
        truncated = (truncated | (self._ages >= self._limit)) & ~terminated
        self._ended, self._scores, self._frame = terminated | truncated, score, frame[0]
        self._losses[self._ended | (self._ages >= LONG_EPISODE_STEPS)] = 0
        return Step(frame, reward, score, first, terminated, truncated, self._lives_lost() & ~first)

    def _reset(self, i: int) -> list[np.ndarray]:
        obs, _ = self._env(i).reset(seed=self._next_seeds[i])
        self._next_seeds[i] = None
        return self._observer.read(obs)

    def _advance(self, i: int, action: int) -> tuple[list[np.ndarray], tuple[Any, ...]]:
        """Returns the views, and the reward, the score and the two end flags."""
        obs, reward, terminated, truncated, info = self._env(i).step(action + self._first_action)
        reward = np.asarray(reward, float).item()
        score = float(info[self._score_key]) if self._score_key else self._scores[i] + reward
        if not math.isfinite(reward + score):
            raise PlayfieldError("the env returned a reward or score that is not finite")
        return self._observer.read(obs), (reward, score, bool(terminated), bool(truncated))

    def _lives_lost(self) -> np.ndarray:
        before = self._lives
        if self._is_atari:
            games: list[Any] = [self._env(i).unwrapped for i in range(len(before))]
            self._lives = np.array([game.ale.lives() for game in games])
        return self._lives < before

    def _recover(self, i: int, error: BaseException, wait: bool) -> None:
        restarts_itself = isinstance(error, EpisodeLostError)
        self.last_fault = str(error) if restarts_itself else f"the env failed: {describe(error)}"
        self._losses[i] += 1
        if self._losses[i] >= MAX_LOSSES_IN_A_ROW:
            raise PlayfieldError(
                f"{self.last_fault} ({MAX_LOSSES_IN_A_ROW} episodes in a row)"
            ) from error
        if not restarts_itself:
            self._discard(i)
            self._rebuilds += 1
            self._next_seeds[i] = derive(self._seeds[i], "rebuilt env", self._rebuilds)
            time.sleep(wait * RETRY_SECONDS * 2 ** self._losses[i])

    def restart(self) -> None:
        self._ended = np.ones_like(self._ended)

    def reseed(self, seeds: Sequence[int]) -> None:
        self._seeds = list(seeds)
        self._next_seeds = list(seeds)
        self._rebuilds = 0
        self.restart()

    def render(self) -> np.ndarray:
        with self._calling_envs():
            drawn: Any = self._env(0).render() if self._renders else None
        if drawn is not None:
            return as_picture(drawn)
        view = next((view for view in self.spec.obs.views if view.is_image), None)
        if view is None:
            raise InputError("the env has neither images nor an rgb_array render mode")
        image = self.spec.obs.unpack(self._frame)[view.name]
        image = image.astype(bool) if view.binary else image
        return as_picture(np.moveaxis(image, 0, 2) if len(image) == 3 else image[-1])

    def _discard(self, i: int) -> None:
        env, self._envs[i] = self._envs[i], None
        if env is not None:
            with suppress(Exception, SystemExit):  # it may be broken, and the others must close
                env.close()

    @envs_own_folder()
    def close(self) -> None:
        for i in range(len(self._envs)):
            self._discard(i)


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
