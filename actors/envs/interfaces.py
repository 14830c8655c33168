"""Every kind of env is played through the interface that is defined here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from playfield.replay.spec import ObsSpec


class EpisodeLostError(Exception):
    """A simulator crashed, and its next reset will restart it. The episode is not scored."""


@dataclass(frozen=True)
class EnvSpec:
    """The spec says what an env shows and accepts, and under which protocol it is played."""

    obs: ObsSpec
    num_actions: int
    clip_rewards: bool
    protocol: dict[str, Any]  # all that must match for two scores to be comparable
    action_names: tuple[str, ...] = ()  # if the env has any
    settings: dict[str, Any] = field(default_factory=dict)  # those that it uses, as in force

    def stored_protocol(self) -> dict[str, Any]:
        """Return the protocol as a JSON file holds it, so that the two can be compared."""
        return dict(json.loads(json.dumps(self.protocol)))

    @property
    def is_atari(self) -> bool:
        """Return whether the env is played under the Atari protocol."""
        return "sticky_actions" in self.protocol


@dataclass(frozen=True)
class Rules:
    """An emulator that is offered as a Gymnasium env says with these how it is played."""

    settings: dict[str, Any] = field(default_factory=dict)  # those that it applies, as in force
    protocol: dict[str, Any] = field(default_factory=dict)
    step_limit: int | None = None
    grayscale: bool = False  # by default, as on every emulator's screen
    is_atari: bool = False


def rules_of(env: object) -> Rules:
    """Return a Gymnasium env's rules, which are empty unless it is an emulator."""
    rules = getattr(env, "rules", None)
    return rules if isinstance(rules, Rules) else Rules()


class Step(NamedTuple):
    """A step holds each env's new frame, and what happened on the way to it. All are (N, ...)."""

    frame: np.ndarray
    reward: np.ndarray  # raw
    score: np.ndarray  # of the episode so far
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # never together with `terminated`
    life_lost: np.ndarray
    info: np.ndarray  # of objects: the numbers of the env's `info` at an episode's end, or None


class Envs(Protocol):
    """The envs of a batch are stepped together, and reset themselves."""

    spec: EnvSpec
    last_fault: str  # why an episode was last lost

    def step(self, actions: np.ndarray) -> Step:
        """Take one action in each env.

        The first call, and the one after an env's episode has ended, ignore that env's action and
        return the opening frame of a new episode. An opening frame that comes with no end before
        it means that the episode was lost.
        """

    def begin_step(self, actions: np.ndarray) -> None:
        """Start on the next `step`, with these actions, if the envs have threads of their own."""
        return

    def restart(self) -> None:
        """Drop the episodes in play, so that the next step opens new ones."""

    def reseed(self, seeds: Sequence[int]) -> None:
        """Restart, and play on as new envs with these seeds would."""

    def render(self) -> np.ndarray:
        """Return the first env's screen, (H, W, 3) uint8, if the envs were made for filming."""

    def close(self) -> None:
        """Release the emulators and the engines."""
