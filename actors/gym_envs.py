"""Any Gymnasium env with discrete actions."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from actors.config import MAX_ACTIONS, EnvConfig
from actors.interfaces import EnvSpec, EpisodeLostError, Step
from actors.views import Observer
from replay.errors import InputError, PlayfieldError, describe

Env = gym.Env[Any, Any]
MAX_LOSSES_IN_A_ROW = 3  # of one env, with no whole episode between them


class GymEnvs:
    def __init__(
        self, config: EnvConfig, make: Callable[..., Env], seeds: Sequence[int], film: bool
    ) -> None:
        with ExitStack() as stack:
            env = stack.enter_context(make())
            self._describe(config, env)
            self._renders = film and "rgb_array" in env.metadata.get("render_modes", ())
            if self._renders:
                for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):
                    os.environ.setdefault(driver, "dummy")  # pygame complains on a server
                stack.close()
                env = stack.enter_context(make(render_mode="rgb_array"))
            self._envs = [env] + [stack.enter_context(make()) for _ in seeds[1:]]
            self._closing = stack.pop_all()
        self._seeds: list[int | None] = list(seeds)
        self._ended = np.ones(len(seeds), bool)
        self._ages, self._losses = np.zeros((2, len(seeds)), np.int64)
        self._scores = np.zeros(len(seeds))

    def _describe(self, config: EnvConfig, env: Env) -> None:
        actions = env.action_space
        if not isinstance(actions, spaces.Discrete) or int(actions.n) > MAX_ACTIONS:
            kind = "continuous actions" if isinstance(actions, spaces.Box) else "actions"
            raise InputError(
                f"{config.env} has {kind} {actions}; only Discrete actions are supported, "
                f"up to {MAX_ACTIONS:,}"
            )
        self._first_action = int(actions.start)
        self._observer = Observer(env.observation_space, config)
        self._score_key = env.metadata.get("score_key")
        own_limit = env.spec.max_episode_steps if env.spec else None
        self._limit = min(config.max_episode_steps, own_limit or config.max_episode_steps)
        protocol = {"env": config.env, "actions": int(actions.n), "max_episode_steps": self._limit}
        if self._score_key:
            protocol["score"] = self._score_key
        protocol |= env.metadata.get("protocol", {})
        names = tuple(getattr(env.unwrapped, "get_action_meanings", tuple)())
        names = names if len(names) == actions.n else ()  # a wrapper has changed them
        clips = bool(config.clip_rewards)
        self.spec = EnvSpec(self._observer.spec, int(actions.n), clips, protocol, names)

    def step(self, actions: np.ndarray) -> Step:
        first, count = self._ended.copy(), len(self._envs)
        reward, score = np.zeros((2, count))
        terminated, truncated, life_lost = np.zeros((3, count), bool)
        seen = []
        try:
            for i, env in enumerate(self._envs):
                if not first[i]:
                    try:
                        action = int(actions[i]) + self._first_action
                        obs, reward[i], terminated[i], truncated[i], info = env.step(action)
                        key = self._score_key
                        score[i] = info[key] if key else self._scores[i] + reward[i]
                    except EpisodeLostError as error:
                        self._note_loss(i, error)
                        first[i] = True
                seen.append(self._observer.read(self._reset(i) if first[i] else obs))
            frame = self._observer.pack(seen)
        except InputError:
            raise
        except Exception as error:
            raise PlayfieldError(f"the env failed: {describe(error)}") from error
        if not (np.isfinite(reward).all() and np.isfinite(score).all()):
            raise PlayfieldError("the env returned a reward or score that is not finite")
        self._ages = np.where(first, 0, self._ages + 1)
        truncated = (truncated | (self._ages >= self._limit)) & ~terminated
        self._ended, self._scores, self._frame = terminated | truncated, score, frame[0]
        self._losses[self._ended] = 0
        return Step(frame, reward, score, first, terminated, truncated, life_lost)

    def restart(self) -> None:
        self._ended = np.ones_like(self._ended)

    def _reset(self, i: int) -> Any:
        while True:
            try:
                obs, _ = self._envs[i].reset(seed=self._seeds[i])
                self._seeds[i] = None
                return obs
            except EpisodeLostError as error:
                self._note_loss(i, error)

    def _note_loss(self, i: int, error: EpisodeLostError) -> None:
        self._losses[i] += 1
        if self._losses[i] >= MAX_LOSSES_IN_A_ROW:
            raise PlayfieldError(f"{error} ({MAX_LOSSES_IN_A_ROW} episodes in a row)") from error

    def render(self) -> np.ndarray:
        if self._renders:
            return np.asarray(self._envs[0].render(), np.uint8)
        view = next((view for view in self.spec.obs.views if view.is_image), None)
        if view is None:
            raise InputError("the env has neither images nor an rgb_array render mode")
        image = self.spec.obs.unpack(self._frame)[view.name] * np.uint8(255 if view.binary else 1)
        planes: np.ndarray = image[[0, 1, 2] if len(image) == 3 else [-1, -1, -1]]
        return np.moveaxis(planes, 0, 2)

    def close(self) -> None:
        self._closing.close()


def make_registered(env_id: str, **options: Any) -> Env:
    try:
        return gym.make(env_id, disable_env_checker=True, **options)
    except Exception as error:
        raise InputError(f"cannot make {env_id}: {describe(error)}") from error
