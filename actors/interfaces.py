"""What a rollout needs of an environment and of a policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from playfield.replay.spec import ObsSpec

Weights = dict[str, np.ndarray]
Memory = dict[str, np.ndarray]  # what a policy carries from step to step; each is (N, ...)


class EpisodeLostError(Exception):
    """A simulator crashed, and its next reset will restart it. The episode is not scored."""


@dataclass(frozen=True)
class EnvSpec:
    obs: ObsSpec
    num_actions: int
    clip_rewards: bool
    protocol: dict[str, Any]  # all that must match for two scores to be comparable
    action_names: tuple[str, ...] = ()  # if the env has any
    settings: dict[str, Any] = field(default_factory=dict)  # those that it uses, as in force

    @property
    def is_atari(self) -> bool:
        return "sticky_actions" in self.protocol


@dataclass(frozen=True)
class Rules:
    """What an emulator's game, offered as a Gymnasium env, says about how it is played."""

    settings: dict[str, Any] = field(default_factory=dict)  # those that it applies, as in force
    protocol: dict[str, Any] = field(default_factory=dict)
    step_limit: int | None = None
    grayscale: bool = False  # by default, as on every emulator's screen
    is_atari: bool = False


class Step(NamedTuple):
    """Each env's new frame, and what happened on the way to it. All are (N, ...)."""

    frame: np.ndarray
    reward: np.ndarray  # raw
    score: np.ndarray  # of the episode so far
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # never together with `terminated`
    life_lost: np.ndarray


class Envs(Protocol):
    """A batch of envs. The first call to `step`, and the one after an env's episode has ended,
    ignore that env's action and return the opening frame of a new episode. An opening frame that
    comes with no end before it means that the episode was lost."""

    spec: EnvSpec
    last_fault: str  # why an episode was last lost

    def step(self, actions: np.ndarray) -> Step: ...

    def restart(self) -> None:
        """Drop the episodes in play, so that the next step opens new ones."""

    def render(self) -> np.ndarray:
        """The first env's screen, (H, W, 3) uint8. The envs must have been made for filming."""

    def close(self) -> None: ...


class Sight(NamedTuple):
    """What a policy gets of each env."""

    obs: np.ndarray  # (N, stack, bytes)
    reward: np.ndarray  # raw, paid on the way here
    first: np.ndarray


class Choice(NamedTuple):
    actions: np.ndarray
    extras: dict[str, np.ndarray]  # each (N, ...), stored with the actions
    memory: Memory


class Policy(Protocol):
    def load(self, weights: Weights) -> None:
        """Copy the weights. Until the first call the policy acts at random."""

    def memory(self, count: int) -> Memory:
        """For envs that have not begun."""

    def act(self, sight: Sight, memory: Memory) -> Choice:
        """The policy itself forgets an env's past where `sight.first` is set."""


@runtime_checkable
class Ensemble(Protocol):
    """A policy that holds several players. An evaluation gives each the same games."""

    names: Sequence[str]

    def memory_of(self, player: int) -> Memory:
        """For one env, in which that player then acts."""


@runtime_checkable
class Narrator(Protocol):
    """A policy with something to show beside its game."""

    def narrate(self, screen: np.ndarray, sight: Sight, memory: Memory) -> np.ndarray:
        """The picture to show for one env, whose last action left this memory."""


@dataclass(frozen=True)
class Seat:
    """Where a policy plays."""

    seed: int
    threads: int
    streams: range | None = None  # its envs among the run's `num_streams`; None to evaluate
    num_streams: int = 0
