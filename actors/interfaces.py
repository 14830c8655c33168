"""What a rollout needs of an environment and of a policy."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from replay.spec import ObsSpec

Weights = dict[str, np.ndarray]


class EpisodeLostError(Exception):
    """A simulator crashed, and its next reset will restart it. The episode is not scored."""


@dataclass(frozen=True)
class EnvSpec:
    obs: ObsSpec
    num_actions: int
    clip_rewards: bool
    protocol: dict[str, Any]  # all that must match for two scores to be comparable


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

    def step(self, actions: np.ndarray) -> Step: ...

    def render(self) -> np.ndarray:
        """The first env's screen, (H, W, 3) uint8. The envs must have been made for filming."""

    def close(self) -> None: ...


class Policy(Protocol):
    def load(self, weights: Weights) -> None:
        """Copy the weights. Until the first call the policy acts at random."""

    def act(self, obs: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """From obs (N, stack, bytes): actions (N,), and extras (N,) to store with them."""


@dataclass(frozen=True)
class Seat:
    """Where a policy plays."""

    seed: int
    threads: int
    streams: range | None = None  # its envs among the run's `num_streams`; None to evaluate
    num_streams: int = 0
