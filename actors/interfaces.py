"""These values pass between the code that steps envs and a policy.

A policy gets and returns tensors. The workers around it hold the same values as NumPy arrays.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from playfield.actors.shared_gpu import SharedGpu

Array = TypeVar("Array")
Weights = dict[str, np.ndarray]
StateArrays = dict[str, np.ndarray]  # a policy's state, outside the policy


class TimeStep(NamedTuple, Generic[Array]):
    """A time step is what a policy sees of N envs."""

    obs: Array  # (N, stack, bytes) uint8, which an `Encoder` takes
    reward: Array  # (N,) raw, paid on the way here
    is_first: Array  # (N,) whether an episode opens here
    last_action: Array  # (N,) meaningless where `is_first`


class PolicyOutput(NamedTuple, Generic[Array]):
    """This is what a policy decides for N envs."""

    action: Array  # (N,) integers
    extras: dict[str, Array] = {}  # noqa: RUF012  # each (N, ...), stored with the actions
    state: dict[str, Array] = {}  # noqa: RUF012  # each (N, ...), given back at the next step


@dataclass(frozen=True)
class ActorContext:
    """The context says where a policy plays."""

    seed: int
    threads: int
    streams: range | None = None  # its envs among the run's `num_streams`; None to evaluate
    num_streams: int = 0
    device: str = "cpu"
    has_one_env: bool = False  # as most evaluations during training do
    gpu: SharedGpu | None = None  # where `cuda` is, if the learner is another process
    emulator_threads: int = 1
    takes_turns: bool = False  # half of the envs step while the policy acts for the others
    width: int = 1  # the rollouts, each of `envs_per_actor` envs, that it plays side by side
