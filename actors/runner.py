"""Envs deal in NumPy arrays and policies in tensors. The runner stands between the two."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from playfield.actors.interfaces import ActorContext, PolicyOutput, StateArrays, TimeStep, Weights
from playfield.actors.policy import Exploration, Policy
from playfield.kernels.capture import Captured, Values
from playfield.replay.common.errors import PlayfieldError


class PolicyRunner:
    """The runner calls a policy on its device, for the envs of one actor or one evaluation."""

    def __init__(self, policy: Policy[Any, Any], actor: ActorContext) -> None:
        self.policy = policy
        config = policy.config
        # An evaluation is short, and its scores should not depend on what a cache holds.
        is_training = actor.streams is not None
        self._captured = Captured(
            "the policy",
            self._act,
            policy,
            policy.context.device,
            config.capture if is_training else "never",
            repeatable=not is_training or config.inline,
        )
        self.players = policy.players
        self.narrates = policy.narrates
        self._device = policy.context.device
        self._has_weights = False
        self._position = None
        if actor.streams is not None:
            position = np.array(actor.streams) / max(actor.num_streams - 1, 1)
            self._position = self._tensor(position)

    def load(self, weights: Weights) -> None:
        """Copy new weights into the network, each only once, since actors do this very often."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # only read
            tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
        self.policy.network.load_state_dict(tensors)
        self._has_weights = True
        self._captured.disturb()
        self.policy.on_new_weights()

    def initial_state(self, count: int) -> StateArrays:
        """Return the state of `count` envs that have not begun."""
        return _arrays(self.policy.initial_state(count))

    def initial_state_of(self, player: int) -> StateArrays:
        """Return the state of one env in which this player is to act."""
        return _arrays(self.policy.initial_state_of(player))

    @torch.no_grad()
    def act(
        self, timestep: TimeStep[np.ndarray], state: StateArrays, progress: float = 1
    ) -> PolicyOutput[np.ndarray]:
        """Choose an action for each env, at this fraction of the run's budget."""
        now, tensors = self._inputs(timestep, state)
        exploration = Exploration(
            self._position is not None, float(progress), self._has_weights, self._position
        )
        arguments = now._asdict() | exploration._asdict() | _within("state", tensors)
        on_device = self._captured(arguments, progress)
        if self._device.type == "cuda":
            # Reading a result would spin on a core that the emulators need.
            done = torch.cuda.Event(blocking=True)
            done.record()
            done.synchronize()
        results = _arrays(on_device)
        self._check(results["action"], len(timestep.obs))
        return PolicyOutput(results["action"], _part("extras", results), _part("state", results))

    def _act(self, values: Values) -> Values:
        """Call the policy, with its arguments and its results as flat dicts."""
        timestep = TimeStep(*(values[name] for name in TimeStep._fields))
        exploration = Exploration(*(values[name] for name in Exploration._fields))
        output = self.policy.act(timestep, _part("state", values), exploration)
        if not isinstance(output, PolicyOutput):
            raise self._fault(f"a PolicyOutput, and not a {type(output).__name__}")
        extras = _within("extras", output.extras)
        return {"action": output.action} | extras | _within("state", output.state)

    @torch.inference_mode()
    def outputs(self, timestep: TimeStep[np.ndarray], state: StateArrays) -> dict[str, np.ndarray]:
        """Return what the policy would base its next choice on."""
        return _arrays(self.policy.outputs(*self._inputs(timestep, state)))

    @torch.inference_mode()
    def narrate(
        self, screen: np.ndarray, timestep: TimeStep[np.ndarray], state: StateArrays
    ) -> np.ndarray:
        """Return the picture to show for one env."""
        return self.policy.narrate(screen, *self._inputs(timestep, state))

    def _check(self, action: np.ndarray, count: int) -> None:
        """An emulator given an action that it does not have may crash, or take another."""
        if action.shape != (count,) or action.dtype.kind not in "iu":
            raise self._fault(f"{count} integers, and not {action.dtype} of shape {action.shape}")
        num_actions = self.policy.context.spec.num_actions
        if action.min() < 0 or action.max() >= num_actions:
            raise self._fault(f"actions from 0 to {num_actions - 1}, and not {action.tolist()}")

    def _fault(self, expected: str) -> PlayfieldError:
        return PlayfieldError(f"{type(self.policy).__name__}.act should return {expected}")

    def _inputs(
        self, timestep: TimeStep[np.ndarray], state: StateArrays
    ) -> tuple[TimeStep[Tensor], dict[str, Tensor]]:
        obs, reward, is_first, last_action = timestep
        arrays = obs, reward.astype(np.float32), is_first, last_action
        tensors = {name: self._tensor(array) for name, array in state.items()}
        return TimeStep(*map(self._tensor, arrays)), tensors

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """NumPy has no bf16."""
    return {
        name: (each.float() if each.dtype == torch.bfloat16 else each).numpy(force=True)
        for name, each in tensors.items()
    }


def _within(part: str, values: Values) -> dict[str, Any]:
    return {f"{part}/{name}": value for name, value in values.items()}


def _part(part: str, values: Values) -> dict[str, Any]:
    prefix = f"{part}/"
    return {n.removeprefix(prefix): value for n, value in values.items() if n.startswith(prefix)}
