"""What a rollout needs of a policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

Weights = dict[str, np.ndarray]
PolicyState = dict[str, np.ndarray]  # what a policy carries from step to step; each is (N, ...)


class TimeStep(NamedTuple):
    """What a policy gets of each env."""

    obs: np.ndarray  # (N, stack, bytes)
    reward: np.ndarray  # raw, paid on the way here
    first: np.ndarray


class PolicyOutput(NamedTuple):
    actions: np.ndarray
    extras: dict[str, np.ndarray]  # each (N, ...), stored with the actions
    memory: PolicyState


class Policy(Protocol):
    def load(self, weights: Weights) -> None:
        """Copy the weights. Until the first call the policy acts at random."""

    def memory(self, count: int) -> PolicyState:
        """For envs that have not begun."""

    def act(self, timestep: TimeStep, memory: PolicyState) -> PolicyOutput:
        """The policy itself forgets an env's past where `timestep.first` is set."""


@runtime_checkable
class Ensemble(Protocol):
    """A policy that holds several players. An evaluation gives each the same games."""

    names: Sequence[str]

    def initial_state_of(self, player: int) -> PolicyState:
        """For one env, in which that player then acts."""


@runtime_checkable
class Narrator(Protocol):
    """A policy with something to show beside its game."""

    def narrate(self, screen: np.ndarray, timestep: TimeStep, memory: PolicyState) -> np.ndarray:
        """The picture to show for one env, whose last action left this memory."""


@dataclass(frozen=True)
class ActorContext:
    """Where a policy plays."""

    seed: int
    threads: int
    streams: range | None = None  # its envs among the run's `num_streams`; None to evaluate
    num_streams: int = 0
