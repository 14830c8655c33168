"""A queue's rollouts are each trained on once, in the order that the driver asked for them."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from typing_extensions import override

from playfield.replay.common.errors import InputError, WorkerLostError
from playfield.replay.common.handle import unless_lost
from playfield.replay.frames import BLOCK_FRAMES, CompressedFrames, compress, frame_numbers
from playfield.replay.segment import Rollout
from playfield.replay.table import (
    CompressedBatch,
    Demand,
    Reader,
    ReaderContext,
    Shard,
    Sharding,
    Shards,
    Table,
    share_of_batch,
)


@dataclass(frozen=True)
class Unroll(CompressedBatch):
    """An unroll is T steps of N envs. `block` and `offset` (T + 1, N, stack) locate its frames."""

    columns: dict[str, np.ndarray]
    blocks: list[bytes]

    @override
    def split(self) -> tuple[dict[str, np.ndarray], CompressedFrames]:
        """Return the arrays that `QueueTable` describes."""
        columns = {name: column.copy() for name, column in self.columns.items()}
        obs = frame_numbers(columns.pop("block"), columns.pop("offset"))
        return columns, CompressedFrames(self.blocks, {"obs": obs}, rows_share_blocks=True)


def cut(rollout: Rollout, length: int, gamma: float) -> list[Unroll]:
    """Cut a rollout into unrolls of `length` steps, which share their blocks."""
    envs, rows = rollout.frames.shape[:2]
    stack = rows - rollout.length
    # Row t's stack ends at frame t + stack - 1, and reaches no further back than its episode does.
    newest = np.arange(stack - 1, rows)[:, None]
    opening = np.maximum.accumulate(np.where(rollout.outcomes["first"], newest, 0))
    frame = np.maximum(newest[..., None] + np.arange(1 - stack, 1), opening[..., None])
    block, offset = np.divmod(frame, BLOCK_FRAMES)
    block += np.arange(envs)[:, None] * math.ceil(rows / BLOCK_FRAMES)
    blocks = [each for stream in rollout.frames for each in compress(stream)]

    steps = rollout.choices | {
        "reward": rollout.outcomes["reward"][1:],
        "discount": np.where(rollout.outcomes["terminated"][1:], np.float32(0), np.float32(gamma)),
        "is_first": rollout.outcomes["first"][:-1],
        "mask": ~rollout.outcomes["first"][1:],
    }
    frames = {"block": block.astype(np.int32), "offset": offset.astype(np.uint8)}
    unrolls = []
    for start in range(0, rollout.length, length):
        stop = start + length
        columns = {name: column[start:stop] for name, column in steps.items()}
        columns |= {name: column[start : stop + 1] for name, column in frames.items()}
        unrolls.append(Unroll(columns, blocks))
    return unrolls


def join(unrolls: Sequence[Unroll]) -> Unroll:
    """Put unrolls side by side, as if they came from more envs."""
    parts: list[dict[str, np.ndarray]] = []
    blocks: list[bytes] = []
    for unroll in unrolls:
        parts.append(unroll.columns | {"block": unroll.columns["block"] + len(blocks)})
        blocks += unroll.blocks
    return Unroll({name: np.hstack([part[name] for part in parts]) for name in parts[0]}, blocks)


class QueueShard(Shard):
    """This shard holds unrolls by their sequence numbers.

    The driver asks only for those that have arrived, so nothing blocks. It gives a lost actor's
    numbers to another, so a number may arrive twice. A checkpoint keeps none of these few steps.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, Unroll] = {}
        self._next = 0

    def add(self, sequence: int, unrolls: list[Unroll]) -> None:
        """Keep these unrolls, which are numbered from `sequence`, unless their turn has passed."""
        # The arrays of a message are views, which would pin Ray's object store.
        for number, unroll in enumerate(copy.deepcopy(unrolls), sequence):
            if number >= self._next:
                self._waiting[number] = unroll

    def take(self, first: int, count: int) -> list[Unroll | None]:
        """Remove and return `count` unrolls, with None for any that went to a lost shard."""
        self._next = first + count
        taken = [self._waiting.pop(number, None) for number in range(first, self._next)]
        self._waiting = {n: unroll for n, unroll in self._waiting.items() if n >= self._next}
        return taken

    @override
    def status_line(self) -> str:
        return f"{len(self._waiting)} rollouts waiting"


@dataclass(frozen=True)
class QueueTable(Table):
    """This is a queue of fresh rollouts, each of which is trained on once.

    A batch is T = `rollout_steps` steps of N = `rollouts_per_update` x `envs_per_actor` envs. It
    has `obs` (T + 1, N, stack, bytes), and these, each (T, N), about the step from obs[t] to
    obs[t + 1]: `action`, `reward` and the policy's extras; `discount`, which is `gamma`, or 0 after
    a termination; `is_first`, where obs[t] opens an episode; and `mask`, which is false where
    obs[t] closes one. Such a row is no step, and must be left out of the loss.
    """

    takes_steps: ClassVar[bool] = True

    rollout_steps: int
    gamma: float
    rollouts_per_update: int = 1
    max_lag_updates: int = 2  # by which the weights that played a rollout may trail the learner's

    @property
    def window(self) -> int:
        """Return the most rollouts that may be asked for and not yet trained on."""
        return self.rollouts_per_update * (self.max_lag_updates + 1)

    @override
    def max_actors(self, envs_per_actor: int, segment_steps: int) -> int:
        return self.window

    @override
    def rows_for_one_batch(self) -> int:
        return self.rollout_steps * self.rollouts_per_update

    @override
    def sharding(self, demand: Demand) -> Sharding:
        """Each learner has a shard, which gets its share of the envs in every rollout."""
        if demand.shards not in (None, 1, demand.learners):
            raise InputError(
                f"shards = {demand.shards}, but a queue has one shard for each learner"
            )
        envs = share_of_batch("envs_per_actor", demand.envs_per_actor, demand.learners)
        rows = self.window * self.rollout_steps * envs
        return Sharding(demand.learners, rows, f"max_lag_updates = {self.max_lag_updates:,}")

    @override
    def shard(self, rows: int, seed: int, incarnation: int) -> QueueShard:
        return QueueShard()

    @override
    def writer(self, shards: Shards, num_streams: int) -> "QueueWriter":
        return QueueWriter(shards, self.rollout_steps, self.gamma)

    @override
    def reader(self, context: ReaderContext) -> "QueueReader":
        return QueueReader(context.shards, context.rank, self.rollouts_per_update)


@dataclass
class QueueWriter:
    """This writer gives each shard an equal share of a rollout's envs."""

    shards: Shards
    rollout_steps: int
    gamma: float

    def add(self, rollout: Rollout) -> None:
        """Send a rollout, and wait until the shards have it."""
        calls = [
            shard.call(QueueShard.add, rollout.sequence, cut(part, self.rollout_steps, self.gamma))
            for shard, part in zip(self.shards, rollout.split(len(self.shards)), strict=True)
        ]
        for call in calls:
            unless_lost(call)


class QueueReader(Reader):
    """This reader takes rollouts from its learner's own shard, in order."""

    def __init__(self, shards: Shards, rank: int, rollouts_per_update: int) -> None:
        self.shards = shards
        self._rank = rank
        self._size = rollouts_per_update
        self._sequence = 0
        self._last: Unroll | None = None

    @override
    def take(self, count: int) -> list[Unroll]:
        size = self._size
        total = count * size
        taken = unless_lost(self.shards[self._rank].call(QueueShard.take, self._sequence, total))
        self._sequence += total
        if taken is None:
            taken = [None] * total
        unrolls = [self._or_blank(unroll) for unroll in taken]
        return [join(unrolls[start : start + size]) for start in range(0, total, size)]

    def _or_blank(self, unroll: Unroll | None) -> Unroll:
        """Return the unroll, or if it was lost with its shard, one whose steps are all masked."""
        if unroll is not None:
            self._last = unroll
            return unroll
        if self._last is None:
            raise WorkerLostError("the queue was lost before the first update")
        mask = np.zeros_like(self._last.columns["mask"])
        return Unroll(self._last.columns | {"mask": mask}, self._last.blocks)
