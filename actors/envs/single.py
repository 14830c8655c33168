"""One env is offered here as a Gymnasium env, under a run's protocol."""

import operator
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from typing_extensions import override

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import Step
from playfield.actors.envs.make import make_envs
from playfield.actors.seeds import SEED_LIMIT, derive
from playfield.actors.video.film import FRAMES_PER_SECOND
from playfield.replay.common.errors import InputError
from playfield.replay.frames import FrameStack
from playfield.replay.spec import Observation, ObsSpec


class AgentEnv(gym.Env[Any, Any]):
    """This env shows what the agent saw in training, and pays the raw rewards.

    An episode is a whole one, with all of its lives, and `info["score"]` is its score so far. If
    the simulator fails, the episode is truncated at its last good frame, and `info["lost"]` says
    why.
    """

    def __init__(self, config: EnvConfig, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise InputError(
                f"render_mode = {render_mode!r}: should be 'rgb_array' or None; for a window, "
                "put gymnasium.wrappers.HumanRendering around 'rgb_array'"
            )
        self.render_mode = render_mode
        # Each env has its own, since Gymnasium's vector envs write into it.
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": FRAMES_PER_SECOND}
        self._envs = make_envs(config, [0], film=render_mode is not None)
        self._obs_spec = self._envs.spec.obs
        self._num_actions = self._envs.spec.num_actions
        self.observation_space = _space_of(self._obs_spec)
        self.action_space = spaces.Discrete(self._num_actions)
        self._stack = FrameStack(self._obs_spec, 1)
        self._has_begun = False
        self._is_over = False
        self._is_closed = False

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self._require_open()
        if options:
            raise InputError(f"options = {options!r}: a run's env is reset without options")
        super().reset(seed=seed)
        if seed is None and not self._has_begun:
            seed = int(self.np_random.integers(SEED_LIMIT))
        if seed is not None:
            self._envs.reseed([seed if seed < SEED_LIMIT else derive(seed, "large seed")])
        elif not self._is_over:
            self._envs.restart()
        self._take(self._envs.step(np.zeros(1, np.int64)))
        self._has_begun = True
        return self._observation(), {"score": self._score}

    @override
    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._require_reset("step")
        if self._is_over:
            raise ResetNeeded("the episode is over; call reset() before step()")
        step = self._envs.step(np.array([self._checked(action)]))
        if step.first[0]:
            return self._truncate_lost_episode()
        self._take(step)
        terminated = bool(step.terminated[0])
        truncated = bool(step.truncated[0])
        info = {"score": self._score}
        return self._observation(), float(step.reward[0]), terminated, truncated, info

    @override
    def render(self) -> Any:
        if self.render_mode is None:
            raise InputError("to render, make the env with render_mode='rgb_array'")
        self._require_reset("render")
        return self._envs.render().copy()

    @override
    def close(self) -> None:
        self._is_closed = True
        self._envs.close()

    def get_action_meanings(self) -> list[str]:
        """Return the name of each action, or no names if the env has none."""
        return list(self._envs.spec.action_names)

    def _take(self, step: Step) -> None:
        self._frames = self._stack.push(step.frame, step.first)[0]
        self._score = float(step.score[0])
        self._is_over = bool(step.terminated[0] or step.truncated[0])

    def _observation(self) -> Observation:
        return self._obs_spec.to_observation(self._frames)

    def _truncate_lost_episode(self) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        fault = self._envs.last_fault
        warnings.warn(f"the episode is truncated, since {fault}", RuntimeWarning, stacklevel=3)
        self._envs.restart()  # the batch has opened the next episode, which is `reset`'s to do
        self._is_over = True
        return self._observation(), 0.0, False, True, {"score": self._score, "lost": fault}

    def _checked(self, action: Any) -> int:
        """Refuse an action outside the space, on which an emulator may crash."""
        try:
            index = operator.index(action)
        except TypeError:
            index = None
        if index is None or not 0 <= index < self._num_actions:
            raise InputError(
                f"action = {action!r}: should be an integer from 0 to {self._num_actions - 1}"
            )
        return index

    def _require_open(self) -> None:
        if self._is_closed:
            raise ClosedEnvironmentError("the env has been closed")

    def _require_reset(self, method: str) -> None:
        self._require_open()
        if not self._has_begun:
            raise ResetNeeded(f"call reset() before {method}()")


def _space_of(spec: ObsSpec) -> spaces.Space[Any]:
    """Return the space of what `spec.to_observation` gives."""
    boxes: list[tuple[str, spaces.Space[Any]]] = []
    for view in spec.views:
        low, high = (0, 255) if view.dtype is np.uint8 else (-np.inf, np.inf)
        shape = spec.observation_shapes[view.name]
        boxes.append((view.name, spaces.Box(low, high, shape, view.dtype)))
    return spaces.Dict(boxes) if len(boxes) > 1 else boxes[0][1]
