"""Any Gymnasium env with discrete actions, seen as images or as vectors."""

import os
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from actors.config import EnvConfig
from actors.interfaces import EnvSpec, Step
from replay.errors import InputError, PlayfieldError, describe
from replay.frames import ObsSpec

MIN_IMAGE_SIDE = 24  # smaller grids do better as vectors
MAX_VECTOR = 65_536
MAX_ACTIONS = 4_096


class ImageView:
    """Scales a Box of (H, W), (H, W, C) or (C, H, W) to uint8 (C, size, size)."""

    def __init__(self, space: spaces.Box, config: EnvConfig) -> None:
        self._channels_first = len(space.shape) == 3 and space.shape[0] < space.shape[2]
        channels = 1 if len(space.shape) == 2 else space.shape[0 if self._channels_first else 2]
        self._to_gray = config.grayscale and channels == 3
        self._low, self._high = float(space.low.min()), float(space.high.max())
        self.shape = (1 if self._to_gray else channels, config.frame_size, config.frame_size)

    @staticmethod
    def fits(space: spaces.Box) -> bool:
        sides = sorted(space.shape)[-2:]
        return len(space.shape) in (2, 3) and sides[0] >= MIN_IMAGE_SIDE and space.is_bounded()

    def __call__(self, obs: Any) -> np.ndarray:
        import cv2

        image = np.asarray(obs)
        if (self._low, self._high) != (0, 255):
            image = (image.astype(np.float32) - self._low) * (255 / (self._high - self._low))
        if image.dtype != np.uint8:
            image = image.round().clip(0, 255).astype(np.uint8)
        image = np.ascontiguousarray(np.moveaxis(image, 0, 2) if self._channels_first else image)
        if self._to_gray:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        image = cv2.resize(image, self.shape[1:], interpolation=cv2.INTER_AREA)
        return np.moveaxis(np.atleast_3d(image), 2, 0)


class VectorView:
    """Flattens any other space to float32; discrete parts become one-hot."""

    def __init__(self, space: spaces.Space[Any], config: EnvConfig) -> None:
        if not space.is_np_flattenable or spaces.flatdim(space) > MAX_VECTOR:
            raise InputError(
                f"{config.env} observes {space}; only one image, or up to {MAX_VECTOR:,} numbers, "
                "is supported"
            )
        self._space = space
        self.shape = (spaces.flatdim(space),)

    def __call__(self, obs: Any) -> np.ndarray:
        return np.asarray(spaces.flatten(self._space, obs), np.float32)


class GymEnvs:
    def __init__(self, config: EnvConfig, seeds: Sequence[int], film: bool) -> None:
        self._envs = [_make(config.env) for _ in seeds]
        env = self._envs[0]
        actions, space = env.action_space, env.observation_space
        if not isinstance(actions, spaces.Discrete) or int(actions.n) > MAX_ACTIONS:
            kind = "continuous actions" if isinstance(actions, spaces.Box) else "actions"
            raise InputError(
                f"{config.env} has {kind} {actions}; only Discrete actions are supported, "
                f"up to {MAX_ACTIONS:,}"
            )
        is_image = isinstance(space, spaces.Box) and ImageView.fits(space)
        self._view = (ImageView if is_image else VectorView)(space, config)  # type: ignore[arg-type]
        self._renders = film and "rgb_array" in env.metadata.get("render_modes", ())
        if self._renders:
            os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # pygame complains on a server
            env.close()
            self._envs[0] = _make(config.env, render_mode="rgb_array")
        self._first_action = int(actions.start)
        self._seeds: list[int | None] = list(seeds)
        self._ended = np.ones(len(seeds), bool)
        self._ages = np.zeros(len(seeds), np.int64)
        own_limit = env.spec.max_episode_steps if env.spec else None
        self._limit = min(config.max_episode_steps, own_limit or config.max_episode_steps)
        self.spec = EnvSpec(
            ObsSpec(self._view.shape, config.frame_stack or (4 if is_image else 1)),
            int(actions.n),
            clip_rewards=bool(config.clip_rewards),
            protocol={
                "env": config.env,
                "actions": int(actions.n),
                "max_episode_steps": self._limit,
            },
        )

    def step(self, actions: np.ndarray) -> Step:
        first, count = self._ended, len(self._envs)
        frame = np.empty((count, *self.spec.obs.shape), self.spec.obs.dtype)
        reward = np.zeros(count)
        terminated, truncated, life_lost = np.zeros((3, count), bool)
        try:
            for i, env in enumerate(self._envs):
                if first[i]:
                    obs, _ = env.reset(seed=self._seeds[i])
                    self._seeds[i] = None
                else:
                    action = int(actions[i]) + self._first_action
                    obs, reward[i], terminated[i], truncated[i], _ = env.step(action)
                frame[i] = self._view(obs)
        except Exception as error:
            raise PlayfieldError(f"the env failed: {describe(error)}") from error
        if not (np.isfinite(reward).all() and np.isfinite(frame).all()):
            raise PlayfieldError("the env returned a reward or observation that is not finite")
        self._ages = np.where(first, 0, self._ages + 1)
        truncated = (truncated | (self._ages >= self._limit)) & ~terminated
        self._ended, self._frame = terminated | truncated, frame[0]
        return Step(frame, reward, first, terminated, truncated, life_lost)

    def render(self) -> np.ndarray:
        if self._renders:
            return np.asarray(self._envs[0].render(), np.uint8)
        if not self.spec.obs.is_image:
            raise InputError("the env has neither images nor an rgb_array render mode")
        planes: np.ndarray = self._frame[[0, 1, 2] if len(self._frame) == 3 else [-1, -1, -1]]
        return np.moveaxis(planes, 0, 2)

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _make(env_id: str, **options: Any) -> gym.Env[Any, Any]:
    try:
        return gym.make(env_id, disable_env_checker=True, **options)
    except Exception as error:
        raise InputError(f"cannot make {env_id}: {describe(error)}") from error
