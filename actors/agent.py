"""A trained agent can be used in any Python program, on a Gymnasium env's observations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from playfield.actors.config import EnvConfig
from playfield.actors.interfaces import TimeStep
from playfield.actors.runner import PolicyRunner
from playfield.replay.common.errors import InputError
from playfield.replay.spec import ObsSpec

if TYPE_CHECKING:
    import gymnasium as gym


class AgentModule(nn.Module):
    """This is a run's `network` as a plain module, which takes the env's own observations.

    It takes a batch of what `agent.make_env()` shows, as a tensor of any type or as a dict of them.
    Pixels run from 0 to 255. Any further inputs go to the network as they are.
    """

    def __init__(self, network: nn.Module, obs: ObsSpec) -> None:
        super().__init__()
        self.network = network
        self._shapes = obs.observation_shapes

    def forward(self, obs: Tensor | Mapping[str, Tensor], *inputs: Tensor) -> Any:
        """Return the network's outputs, such as Q-values (B, A)."""
        views = obs if isinstance(obs, Mapping) else dict.fromkeys(self._shapes, obs)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            self._check(views)
        dtype = next(self.parameters()).dtype
        return self.network({name: views[name].to(dtype) for name in self._shapes}, *inputs)

    def _check(self, views: Mapping[str, Tensor]) -> None:
        for name, shape in self._shapes.items():
            view = views.get(name)
            is_batch = isinstance(view, Tensor) and view.ndim > len(shape)
            if not (view is not None and is_batch and view.shape[-len(shape) :] == shape):
                got = tuple(view.shape) if isinstance(view, Tensor) else type(view).__name__
                wanted = ", ".join(map(str, ("B", *shape)))
                raise InputError(f"the module takes {name!r} as a tensor ({wanted}), not {got}")


class Agent:
    """An agent plays as it does in evaluation. `playfield.load` makes one."""

    def __init__(self, config: EnvConfig, runner: PolicyRunner) -> None:
        self.config = config
        self.spec = runner.policy.context.spec
        self.module = AgentModule(runner.policy.network, self.spec.obs).eval()
        self._runner = runner
        self._state: dict[str, np.ndarray] | None = None  # None until the first step
        self._is_first = np.ones(0, bool)
        self._last_action = np.zeros(0, np.int64)

    def __repr__(self) -> str:
        return f"<Agent of {type(self._runner.policy).__name__} on {self.config.env}>"

    def make_env(self, render_mode: str | None = None) -> "gym.Env[Any, Any]":
        """Return the run's env, with its wrappers, frame skip, resizing and frame stack."""
        from playfield.actors.envs.single import AgentEnv

        return AgentEnv(self.config, render_mode)

    def reset(self, which: Any = None) -> None:
        """Begin a new episode. In a batch, `which` (N,) may mark the envs that begin one."""
        if which is None:
            self._state = None
        elif self._state is not None:
            self._is_first = self._is_first | self._per_env(
                "which", which, len(self._is_first), bool
            )

    def act(self, obs: Any, reward: Any = None) -> Any:
        """Return an action for one observation, or an array of actions for a batch of them.

        `reward` is what the last step paid. An agent that plays for a target return needs it.
        """
        timestep, state, is_batch = self._inputs(obs, reward)
        output = self._runner.act(timestep, state)
        self._state = output.state
        self._last_action = output.action.copy()
        self._is_first = np.zeros(len(output.action), bool)
        return output.action if is_batch else int(output.action[0])

    def outputs(self, obs: Any, reward: Any = None) -> dict[str, np.ndarray]:
        """Return what `act` would choose by, such as `q_values`. This is no step of the episode."""
        timestep, state, is_batch = self._inputs(obs, reward)
        outputs = self._runner.outputs(timestep, state)
        return outputs if is_batch else {name: rows[0] for name, rows in outputs.items()}

    def _inputs(
        self, obs: Any, reward: Any
    ) -> tuple[TimeStep[np.ndarray], dict[str, np.ndarray], bool]:
        frames = self.spec.obs.from_observation(_as_arrays(obs))
        is_batch = frames.ndim == 3
        if frames.ndim > 3 or len(frames) == 0:
            raise InputError(f"obs should be one observation or one batch, not {frames.shape[:-2]}")
        frames = frames if is_batch else frames[None]
        count = len(frames)
        if self._state and count != len(self._is_first):
            raise InputError(
                f"this agent remembers {len(self._is_first)} env(s), and got {count}; call reset()"
            )
        if self._state is None or count != len(self._is_first):
            state = self._runner.initial_state(count)
            is_first, last_action = np.ones(count, bool), np.zeros(count, np.int64)
        else:
            state, is_first, last_action = self._state, self._is_first, self._last_action
        if reward is None and self._runner.policy.needs_reward and not is_first.all():
            raise InputError(
                "this agent follows its return; call act(obs, reward) with the last reward"
            )
        rewards = self._per_env("reward", 0 if reward is None else reward, count, float)
        return TimeStep(frames, rewards, is_first, last_action), state, is_batch

    @staticmethod
    def _per_env(name: str, values: Any, count: int, dtype: type) -> np.ndarray:
        array: np.ndarray = np.asarray(_as_arrays(values), dtype)
        if array.shape not in ((), (count,)):
            raise InputError(
                f"{name} should have a value for each of {count} env(s), not {array.shape}"
            )
        return np.broadcast_to(array, count).copy()


def _as_arrays(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {name: _as_arrays(each) for name, each in values.items()}
    return values.numpy(force=True) if isinstance(values, Tensor) else values
