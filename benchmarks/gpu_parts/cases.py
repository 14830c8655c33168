"""Each algorithm's learner gets made-up batches here, of real frames, packed as tables do."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from typing_extensions import override

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.envs.make import make_envs
from playfield.replay.frames import CompressedFrames, compress
from playfield.replay.spec import ObsSpec, View
from playfield.replay.table import CompressedBatch, Packed

ATARI = EnvSpec(ObsSpec((View("screen", (1, 84, 84)),), 4), 6, True, {})
DOOM = EnvSpec(ObsSpec((View("screen", (1, 84, 84)), View("variables", (7,))), 1), 4, False, {})
FROM_DATASET: dict[str, dict[str, Any]] = {
    "dt-rwkv": {"longest_steps": 3000, "return_unit": 1, "target_return": 20},
    "styles": {"return_unit": 1},
}
_FRAMES = 2048
Arrays = dict[str, np.ndarray]
Rng = np.random.Generator


@cache
def _pong() -> np.ndarray:
    """Return frames (T, bytes) of one env under random play."""
    rng = np.random.default_rng(0)
    with closing(make_envs(EnvConfig.model_validate({"env": "ALE/Pong-v5"}), [0])) as envs:
        return np.array([envs.step(rng.integers(6, size=1)).frame[0] for _ in range(_FRAMES)])


@cache
def _blocks() -> list[bytes]:
    return compress(_pong())


@dataclass(frozen=True)
class Compressed(CompressedBatch):
    """This batch has the numbers of Pong's frames in the place of its observations."""

    columns: Arrays
    numbers: Arrays
    is_time_first: bool = False

    @override
    def split(self) -> tuple[Arrays, CompressedFrames]:
        return self.columns, CompressedFrames(_blocks(), self.numbers, self.is_time_first)


@dataclass(frozen=True)
class Plain:
    """This batch is not packed."""

    arrays: Arrays

    def decode(self, spec: ObsSpec) -> Arrays:
        """Return the arrays."""
        return self.arrays


def _following(rng: Rng, size: int, steps: int) -> np.ndarray:
    """Return the numbers (size, steps) of frames that follow one another."""
    return rng.integers(_FRAMES - 2 * steps - 30, size=(size, 1)) + np.arange(steps)


def _stacks(numbers: np.ndarray) -> np.ndarray:
    stacks: np.ndarray = numbers[..., None] + np.arange(ATARI.obs.stack)
    return stacks


def _transitions(rng: Rng, config: Any) -> Packed:
    size = config.batch_size
    columns = {name: rng.random(size, np.float32) for name in ("reward", "discount", "probability")}
    obs = _following(rng, size, ATARI.obs.stack)
    action = {"action": rng.integers(6, size=size)}
    return Compressed(columns | action, {"obs": obs, "next_obs": obs + config.n_step})


def _rollout_columns(rng: Rng, config: Any, actions: int) -> Arrays:
    size = config.rollout_steps, config.rollouts_per_update * config.envs_per_actor
    return {
        "action": rng.integers(actions, size=size),
        "log_prob": np.full(size, -np.log(actions), np.float32),
        "reward": rng.random(size, np.float32),
        "discount": np.float32(0.99) * (rng.random(size) >= 0.05),
        "mask": rng.random(size) < 0.95,
    }


def _rollout(rng: Rng, config: Any) -> Packed:
    columns = _rollout_columns(rng, config, 6)
    steps, envs = columns["mask"].shape
    obs = _stacks(_following(rng, envs, steps + 1).T)
    return Compressed(columns, {"obs": obs}, is_time_first=True)


def _windows(rng: Rng, config: Any) -> Packed:
    size = config.batch_size, config.window_steps
    columns: Arrays = {
        "action": rng.integers(6, size=size),
        "return_to_go": 10 * rng.standard_normal(size, np.float32),
        "timestep": rng.integers(3000, size=size),
        "mask": rng.random(size) < 0.95,
    }
    frames = _following(rng, size[0], size[1] + ATARI.obs.stack - 1)
    return Compressed(columns, {"frames": frames})


def _groups(rng: Rng, config: Any) -> Packed:
    size = config.groups_per_update, config.group_steps
    ahead = config.horizon
    columns = {
        "action": rng.integers(6, size=size),
        "rewards": rng.random((*size, ahead), np.float32) / ahead,
        "reach": np.full(size, ahead),
        "not_terminated": rng.random(size) < 0.95,
        "mask": np.ones(size, bool),
    }
    obs = _stacks(_following(rng, *size))
    return Compressed(columns, {"obs": obs, "next_obs": obs + ahead})


def _with_variables(rng: Rng, steps: int, envs: int) -> np.ndarray:
    """Return observations (steps, envs, 1, bytes) with a screen and game variables."""
    screens = _pong()[_following(rng, envs, steps).T.ravel()]
    variables = rng.integers(3, size=(len(screens), 7))
    return DOOM.obs.pack({"screen": screens, "variables": variables}).reshape(steps, envs, 1, -1)


def _streams(rng: Rng, config: Any) -> Packed:
    steps, envs = size = config.window_steps, config.streams
    first = rng.random((steps + 1, envs)) < 0.05
    arrays = {"action": rng.integers(4, size=size), "is_first": first[:-1], "mask": ~first[1:]}
    return Plain(arrays | {"obs": _with_variables(rng, steps + 1, envs)})


def _controller_rollout(rng: Rng, config: Any) -> Packed:
    arrays = _rollout_columns(rng, config, 4)
    steps, envs = arrays["mask"].shape
    units = config.lstm_units
    extras = {"inputs": (config.hidden_units + units,), "hidden": (units,), "prediction": (7, 3)}
    for name, shape in extras.items():
        arrays[name] = -rng.random((steps, envs, *shape), np.float32)
    return Plain(arrays | {"obs": _with_variables(rng, steps + 1, envs)})


@dataclass(frozen=True)
class Case:
    """A case says how to feed one algorithm's learner."""

    batches: Mapping[str, Callable[[Rng, Any], Packed]]  # for each phase that learns
    small: Mapping[str, Any]  # settings for a batch that a CPU soon learns from
    steady: Mapping[str, Any] = field(default_factory=dict)  # for updates that draw nothing
    spec: EnvSpec = ATARI


CASES = {
    "rainbow": Case({"train": _transitions}, {"batch_size": 32}, {"noisy": False}),
    "a2c": Case({"train": _rollout}, {"rollouts_per_update": 1, "envs_per_actor": 4}),
    "dt-rwkv": Case(
        {"train": _windows}, {"batch_size": 2, "blocks": 2}, {"dropout": 0, "warmup_updates": 0}
    ),
    "styles": Case({"train": _groups}, {"groups_per_update": 4, "group_steps": 8}),
    "curiosity": Case(
        {"model": _streams, "controller": _controller_rollout},
        {"streams": 4, "window_steps": 10, "rollouts_per_update": 1, "envs_per_actor": 4},
        {"model_learning_rate": 0.01},
        DOOM,
    ),
}
