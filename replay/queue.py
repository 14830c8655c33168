"""A table whose rollouts are each trained on once, in the order that the driver asked for them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from playfield.replay.common.errors import WorkerLostError
from playfield.replay.common.handle import Handle, unless_lost
from playfield.replay.frames import BLOCK_FRAMES, compress, decompress
from playfield.replay.segment import Rollout
from playfield.replay.spec import ObsSpec
from playfield.replay.table import PlainReader


@dataclass(frozen=True)
class Unroll:
    """T steps from each of N envs. `block` and `offset` (T + 1, N, stack) locate their frames."""

    columns: dict[str, np.ndarray]
    blocks: list[bytes]

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """`obs` (T + 1, N, stack, frame_bytes), and the rest (T, N), about the step from obs[t]
        to obs[t + 1]: `action` and the policy's extras, `reward`, `terminated`, and `mask`, which
        is false where obs[t] closes an episode and obs[t + 1] opens the next."""
        columns = {name: column.copy() for name, column in self.columns.items()}
        obs = decompress(spec, self.blocks, columns.pop("block"), columns.pop("offset"))
        return columns | {"obs": obs}


def cut(rollout: Rollout, length: int) -> list[Unroll]:
    """Unrolls of `length` steps, which share their blocks."""
    envs, rows = rollout.frames.shape[:2]
    stack = rows - rollout.length
    # Row t's stack ends at frame t + stack - 1, and reaches no further back than its episode does.
    newest = np.arange(stack - 1, rows)[:, None]
    opening = np.maximum.accumulate(np.where(rollout.outcomes["first"], newest, 0))
    frame = np.maximum(newest[..., None] + np.arange(1 - stack, 1), opening[..., None])
    block, offset = np.divmod(frame, BLOCK_FRAMES)
    block += np.arange(envs)[:, None] * -(-rows // BLOCK_FRAMES)
    blocks = [each for stream in rollout.frames for each in compress(stream)]

    steps = rollout.choices | {
        name: rollout.outcomes[name][1:] for name in ("reward", "terminated")
    }
    steps["mask"] = ~rollout.outcomes["first"][1:]
    frames = {"block": block.astype(np.int32), "offset": offset.astype(np.uint8)}
    return [
        Unroll(
            {name: column[start : start + length] for name, column in steps.items()}
            | {name: column[start : start + length + 1] for name, column in frames.items()},
            blocks,
        )
        for start in range(0, rollout.length, length)
    ]


def join(unrolls: Sequence[Unroll]) -> Unroll:
    """Side by side, as if they came from more envs."""
    parts: list[dict[str, np.ndarray]] = []
    blocks: list[bytes] = []
    for unroll in unrolls:
        parts.append(unroll.columns | {"block": unroll.columns["block"] + len(blocks)})
        blocks += unroll.blocks
    return Unroll({name: np.hstack([part[name] for part in parts]) for name in parts[0]}, blocks)


class QueueShard:
    """Holds unrolls by ticket. The driver asks only for those that have arrived, so nothing blocks,
    and it gives a lost actor's tickets to another, so a ticket may arrive twice."""

    def __init__(self) -> None:
        self._waiting: dict[int, Unroll] = {}
        self._next = 0

    def add(self, sequence: int, unrolls: list[Unroll]) -> None:
        # The arrays of a message are views, which would pin Ray's object store.
        for number, unroll in enumerate(copy.deepcopy(unrolls), sequence):
            if number >= self._next:
                self._waiting[number] = unroll

    def take(self, first: int, count: int) -> list[Unroll | None]:
        """None for those that were sent to a shard which this one replaced."""
        self._next = first + count
        taken = [self._waiting.pop(number, None) for number in range(first, self._next)]
        self._waiting = {n: unroll for n, unroll in self._waiting.items() if n >= self._next}
        return taken

    def status_line(self) -> str:
        return f"{len(self._waiting)} rollouts waiting"

    def seal(self) -> None:
        """Nothing is saved, so a late rollout does no harm."""

    def num_pieces(self) -> int:
        """Nothing is saved: a resumed run goes without these few steps."""
        return 0


@dataclass(frozen=True)
class QueueTable:
    """There is a shard for each learner, which gets its share of the envs in every rollout."""

    rollout_steps: int
    rollouts_per_update: int

    def shard(self, seed: int, incarnation: int) -> QueueShard:
        return QueueShard()

    def writer(self, shards: Sequence[Handle], num_streams: int) -> "QueueWriter":
        return QueueWriter(shards, self.rollout_steps)

    def reader(self, shards: Sequence[Handle], seed: int, rank: int = 0) -> "QueueReader":
        return QueueReader(shards, rank, self.rollouts_per_update)


@dataclass
class QueueWriter:
    shards: Sequence[Handle]
    rollout_steps: int

    def add(self, rollout: Rollout) -> None:
        calls = [
            shard.call("add", rollout.sequence, cut(part, self.rollout_steps))
            for shard, part in zip(self.shards, rollout.split(len(self.shards)), strict=True)
        ]
        for call in calls:
            unless_lost(call)


class QueueReader(PlainReader):
    def __init__(self, shards: Sequence[Handle], rank: int, rollouts_per_update: int) -> None:
        self.shards, self._rank, self._size = shards, rank, rollouts_per_update
        self._sequence = 0
        self._last: Unroll | None = None

    def take(self, count: int) -> list[Unroll]:
        size, total = self._size, count * self._size
        taken = unless_lost(self.shards[self._rank].call("take", self._sequence, total))
        self._sequence += total
        unrolls = [self._or_blank(unroll) for unroll in taken or [None] * total]
        return [join(unrolls[start : start + size]) for start in range(0, total, size)]

    def _or_blank(self, unroll: Unroll | None) -> Unroll:
        """One that went with its shard becomes one with no real step."""
        self._last = last = unroll or self._last
        if last is None:
            raise WorkerLostError("the queue was lost before the first update")
        return unroll or Unroll(
            last.columns | {"mask": np.zeros_like(last.columns["mask"])}, last.blocks
        )
