"""One step of a policy becomes a module whose inputs and outputs are named tensors."""

import builtins
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from playfield.actors.export.draws import Draws, UnexportableError
from playfield.actors.interfaces import TimeStep
from playfield.actors.policy import Exploration, Policy, PolicyState
from playfield.replay.spec import ObsSpec

# A state's name follows one of the first two, and a draw's number follows the third.
STATE, NEXT_STATE, DRAW = "state.", "next_state.", "draw."
_EXAMPLE_ROWS = 7  # the tracer takes a size of 1 for a constant
_PROBE_ROWS = 64  # enough that two random states are never equal


def obs_names(spec: ObsSpec) -> dict[str, str]:
    """Return the name of the graph's input for each view."""
    if len(spec.views) == 1:
        return {spec.views[0].name: "obs"}
    return {view.name: f"obs.{view.name}" for view in spec.views}


def output_name(key: str) -> str:
    """Return the graph's name for one of `Policy.outputs`: its key, unless that is taken."""
    is_taken = key in ("action", *TimeStep._fields) or "." in key
    return f"outputs.{key}" if is_taken else key


class UnpackedObs(dict[str, Tensor]):
    """This is `timestep.obs` in an export: float views by name, as `agent.module` passes them on.

    The usual operator sets of ONNX cannot read bytes as floats, so frames are never packed. This
    keeps the packed tensor's `shape` and `device`, from which policies take the number of envs.
    """

    def __init__(self, views: dict[str, Tensor], spec: ObsSpec) -> None:
        super().__init__(views)
        first = next(iter(views.values()))
        self.shape = (first.shape[0], spec.stack, spec.frame_bytes)
        self.device = first.device

    def size(self, dim: int) -> int:
        """Return the size of one axis of the packed frames."""
        return self.shape[dim]

    def __getitem__(self, name: Any) -> Tensor:
        return super().__getitem__(name) if isinstance(name, str) else self._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UnexportableError(
            "it reads the packed bytes of obs; read them with playfield.Encoder or playfield.unpack"
        )


class PolicyStep(nn.Module):
    """This module acts as a loaded agent does, on the tensors that `example` names.

    Where `is_first` is set, it starts from the policy's initial state. Its user can therefore
    begin with zeros, whatever that state is.
    """

    def __init__(self, policy: Policy[Any, Any], greedy: bool) -> None:
        super().__init__()
        self.network = policy.network
        self.policy = policy
        self.greedy = greedy
        with torch.no_grad():
            timestep = _first_timestep(policy.context.spec.obs, _PROBE_ROWS)
            self.memory = _changing_state(policy, timestep)
            self.has_outputs = _has_outputs(policy, timestep)
        self.input_names = list(self.example())

    def example(self) -> dict[str, Tensor]:
        """Return every input that a policy may read, for a few envs at their first step."""
        spec = self.policy.context.spec.obs
        timestep = _first_timestep(spec, _EXAMPLE_ROWS)
        views = spec.to_arrays(timestep.obs.numpy())
        inputs = {name: torch.from_numpy(views[view]) for view, name in obs_names(spec).items()}
        inputs |= {name: getattr(timestep, name) for name in ("reward", "is_first", "last_action")}
        state = self.policy.initial_state(_EXAMPLE_ROWS)
        return inputs | {STATE + name: state[name].detach().clone() for name in self.memory}

    def forward(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """Return the action, the policy's `outputs`, its next state, and the numbers it drew."""
        inputs = dict(zip(self.input_names, tensors, strict=True))
        spec = self.policy.context.spec.obs
        views = {view: inputs[name].float() for view, name in obs_names(spec).items()}
        obs = UnpackedObs(views, spec)
        timestep: TimeStep[Any] = TimeStep(
            obs, inputs["reward"], inputs["is_first"], inputs["last_action"]
        )
        draws = Draws(self.greedy)
        with draws.in_use(), _symbolic_len(), _refusing_other_draws(self.policy.rng):
            state = dict(self.policy.initial_state(obs.shape[0]))
            for name in self.memory:
                state[name] = _where(timestep.is_first, state[name], inputs[STATE + name])
            outputs = self.policy.outputs(timestep, state) if self.has_outputs else {}
            action, _, next_state = self.policy.act(timestep, state, Exploration())
        return (
            {"action": action.long()}
            | {output_name(key): value for key, value in outputs.items()}
            | {NEXT_STATE + name: next_state[name] for name in self.memory}
            | {f"{DRAW}{number}": each for number, each in enumerate(draws.uniforms)}
        )


def _first_timestep(spec: ObsSpec, count: int) -> TimeStep[Tensor]:
    return TimeStep(
        torch.zeros(count, spec.stack, spec.frame_bytes, dtype=torch.uint8),
        torch.zeros(count),
        torch.ones(count, dtype=torch.bool),
        torch.zeros(count, dtype=torch.int64),
    )


def _changing_state(policy: Policy[Any, Any], timestep: TimeStep[Tensor]) -> list[str]:
    """Name the parts of the state that must be carried from step to step. The graph makes the
    others itself: those that always start alike and are only handed on, such as Styles' style."""
    count = len(timestep.obs)
    state: PolicyState = policy.initial_state(count)
    again = policy.initial_state(count)
    writes = {name: tensor._version for name, tensor in state.items()}
    after = policy.act(timestep, dict(state), Exploration()).state

    def is_constant(name: str) -> bool:
        is_handed_on = after.get(name) is state[name] and state[name]._version == writes[name]
        return is_handed_on and torch.equal(state[name], again[name])

    return [name for name in state if not is_constant(name)]


def _has_outputs(policy: Policy[Any, Any], timestep: TimeStep[Tensor]) -> bool:
    """The default `outputs` calls `network(obs)`, which need not suit a plug-in's network."""
    if type(policy).outputs is not Policy.outputs:
        return True
    try:
        outputs = policy.outputs(timestep, policy.initial_state(len(timestep.obs)))
    except Exception:
        return False
    return all(isinstance(each, Tensor) for each in outputs.values())


def _where(is_first: Tensor, initial: Tensor, carried: Tensor) -> Tensor:
    rows = is_first.reshape(-1, *[1] * (carried.ndim - 1))
    if carried.dtype == torch.bool:  # for which ONNX Runtime has no Where
        return (rows & initial) | (~rows & carried)
    return torch.where(rows, initial, carried)


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Have `len(tensor)` give `tensor.shape[0]`. Python would make a plain int of it, and so fix
    the graph's batch size. torch.export replaces `min` and `max` in the same way."""
    plain_len = builtins.len

    def length(sized: Any) -> int:
        has_rows = isinstance(sized, Tensor | UnpackedObs) and plain_len(sized.shape) > 0
        return sized.shape[0] if has_rows else plain_len(sized)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = plain_len


@contextmanager
def _refusing_other_draws(rng: np.random.Generator) -> Iterator[None]:
    """A number from one of these generators would be frozen into the graph without a word."""

    def states() -> bytes:
        return pickle.dumps((rng.bit_generator.state, np.random.get_state(), random.getstate()))

    before = states()
    yield
    if states() != before:
        raise UnexportableError(
            "it draws from NumPy or `random` by itself; draw with self.draw, self.sample or torch"
        )
