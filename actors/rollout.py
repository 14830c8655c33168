"""The actor: plays a batch of envs and sends what happened to a table."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from actors import seeds
from actors.config import EnvConfig
from actors.envs import make_envs
from actors.interfaces import EnvSpec, Policy, Seat, Weights
from replay.client import TableWriter
from replay.frames import FrameStack, compress
from replay.segment import Segment


@dataclass(frozen=True)
class Collected:
    steps: int
    scores: list[float]  # raw, of the whole games that ended
    weights_version: int
    busy_seconds: float


class Actor:
    def __init__(
        self,
        config: EnvConfig,
        make_policy: Callable[[EnvSpec, Seat], Policy],
        table: TableWriter,
        seat: Seat,
        incarnation: int,
    ) -> None:
        assert seat.streams is not None
        self._streams = np.array(seat.streams)
        env_seeds = [seeds.derive(seat.seed, "env", stream) for stream in seat.streams]
        self._envs = make_envs(config, env_seeds, seat.threads)
        self._policy = make_policy(self._envs.spec, seat)
        self._table = table
        self._incarnation = incarnation
        self._lives_matter = config.life_loss_ends_return
        self._stack = FrameStack(self._envs.spec.obs, len(env_seeds))
        self._actions = np.zeros(len(env_seeds), np.int64)
        self._scores = np.zeros(len(env_seeds))
        self._rows = self._version = 0

    def collect(self, length: int, version: int, weights: Weights | None) -> Collected:
        """Add a segment of `length` rows from each env, played with these weights."""
        started = time.perf_counter()
        if weights is not None and version != self._version:
            self._policy.load(weights)
            self._version = version
        spec = self._envs.spec
        frames = np.empty((len(self._streams), length, *spec.obs.shape), spec.obs.dtype)
        rows: dict[str, list[np.ndarray]] = defaultdict(list)
        scores: list[float] = []
        for t in range(length):
            step = self._envs.step(self._actions)
            self._actions, extras = self._policy.act(self._stack.push(step.frame, step.first))
            last = step.terminated | step.truncated
            frames[:, t] = step.frame
            row = extras | {
                "first": step.first,
                "reward": step.reward.clip(-1, 1) if spec.clip_rewards else step.reward,
                "terminated": step.terminated | (step.life_lost & self._lives_matter),
                "last": last,
                "action": self._actions,
            }
            for name, value in row.items():
                rows[name].append(value)
            self._scores += step.reward
            scores += self._scores[last].tolist()
            self._scores[last] = 0

        columns = {name: np.stack(values) for name, values in rows.items()}
        blocks = [compress(stream) for stream in frames]
        self._table.add(
            Segment(columns, blocks, self._streams, self._incarnation, self._rows, self._version)
        )
        self._rows += length
        steps = int((~columns["first"]).sum())
        return Collected(steps, scores, self._version, time.perf_counter() - started)

    def close(self) -> None:
        self._envs.close()
