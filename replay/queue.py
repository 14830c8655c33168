"""A table whose rollouts are each trained on once, in the order that the driver asked for them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replay.frames import BLOCK_FRAMES, compress, decompress
from replay.handle import Handle
from replay.segment import Rollout
from replay.spec import ObsSpec


@dataclass(frozen=True)
class Unroll:
    """T steps from each of N envs. `block` and `offset` (T + 1, N, stack) locate their frames."""

    columns: dict[str, np.ndarray]
    blocks: list[bytes]

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """`obs` (T + 1, N, stack, frame_bytes), and the rest (T, N), about the step from obs[t]
        to obs[t + 1]: `action` and the policy's extras, `reward`, `terminated`, and `real`, which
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
    steps["real"] = ~rollout.outcomes["first"][1:]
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

    def add(self, ticket: int, unrolls: list[Unroll]) -> None:
        # The arrays of a message are views, which would pin Ray's object store.
        for number, unroll in enumerate(copy.deepcopy(unrolls), ticket):
            if number >= self._next:
                self._waiting[number] = unroll

    def take(self, count: int) -> list[Unroll]:
        self._next += count
        return [self._waiting.pop(number) for number in range(self._next - count, self._next)]

    def num_pieces(self) -> int:
        """Nothing is saved: a resumed run goes without these few steps."""
        return 0

    def finish_loading(self) -> None:
        """Nothing was saved."""


@dataclass(frozen=True)
class QueueTable:
    rollout_steps: int
    rollouts_per_update: int

    def shard(self, seed: int, incarnation: int) -> QueueShard:
        return QueueShard()

    def writer(self, shards: Sequence[Handle], num_streams: int) -> "QueueClient":
        return QueueClient(self, shards[0])

    def reader(self, shards: Sequence[Handle], seed: int) -> "QueueClient":
        return QueueClient(self, shards[0])


@dataclass(frozen=True)
class QueueClient:
    table: QueueTable
    shard: Handle

    def add(self, rollout: Rollout) -> None:
        self.shard.call("add", rollout.ticket, cut(rollout, self.table.rollout_steps)).result()

    def take(self, count: int) -> list[Unroll]:
        size = self.table.rollouts_per_update
        unrolls = self.shard.call("take", count * size).result()
        return [join(unrolls[start : start + size]) for start in range(0, count * size, size)]

    def update(self, batches: Sequence[Unroll], priorities: np.ndarray) -> None:
        """What was taken is gone, so priorities mean nothing here."""

    def flush(self) -> None:
        """No call is ever left in flight."""

    def metrics(self) -> dict[str, float]:
        return {}
