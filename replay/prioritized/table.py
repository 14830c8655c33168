"""Actors and learners reach a sharded replay here, which routes steps and prefetches draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from typing_extensions import override

from playfield.replay.common.errors import PlayfieldError, WorkerLostError
from playfield.replay.common.handle import Future, unless_lost
from playfield.replay.frames import CompressedFrames, frame_numbers
from playfield.replay.prioritized.shard import PrioritizedShard, ReplaySettings, Sample, Status
from playfield.replay.segment import Rollout
from playfield.replay.table import (
    CompressedBatch,
    Reader,
    ReaderContext,
    ReplayTable,
    Shards,
    share_of_batch,
)

_LOST = Status(0.0, 0, 0)


@dataclass(frozen=True)
class PrioritizedTable(ReplayTable):
    """This replay holds n-step transitions, which are drawn in proportion to their priorities.

    A batch has `obs` and `next_obs` (B, stack, bytes), and these, each (B,): `action`; `reward`,
    the discounted sum over the n steps; `discount`, which multiplies the value of `next_obs` and
    is 0 after a termination; and the `probability` of each draw.
    """

    batch_size: int
    stack: int
    gamma: float
    n_step: int = 1
    alpha: float = 0  # the exponent of the priorities; 0 draws uniformly
    actor_priorities: bool = False  # first priorities from the extras `q_taken` and `q_best`

    @property
    @override
    def batch_steps(self) -> int:
        return self.batch_size

    @property
    @override
    def reach(self) -> int:
        return self.stack + self.n_step

    @override
    def shard(self, rows: int, seed: int, incarnation: int) -> PrioritizedShard:
        settings = ReplaySettings(
            rows, self.stack, self.n_step, self.gamma, self.alpha, self.actor_priorities
        )
        return PrioritizedShard(settings, seed, incarnation)

    @override
    def writer(self, shards: Shards, num_streams: int) -> "PrioritizedWriter":
        return PrioritizedWriter(shards, num_streams)

    @override
    def reader(self, context: ReaderContext) -> "PrioritizedReader":
        share = share_of_batch("batch_size", self.batch_size, context.learners)
        seed = context.seed + context.rank
        return PrioritizedReader(context.shards, seed, share, context.batches_per_call)


class PrioritizedWriter:
    """This writer sends each stream to one shard for good, where its rows link to each other."""

    def __init__(self, shards: Shards, num_streams: int) -> None:
        self.shards = shards
        self._num_streams = num_streams

    def add(self, rollout: Rollout) -> None:
        """Send each env's rows to its shard, and wait until they are stored."""
        segment = rollout.segment()
        # Neighbouring streams share a shard, which keeps an actor's messages few.
        homes = segment.streams * len(self.shards) // self._num_streams
        calls = []
        for home in np.unique(homes):
            own = segment.select(np.flatnonzero(homes == home))
            calls.append(self.shards[home].call(PrioritizedShard.add, own))
        for call in calls:
            unless_lost(call)


@dataclass(frozen=True)
class PackedBatch(CompressedBatch):
    """This is a batch before its frames are decoded. The columns are a Sample's, with `shard`."""

    columns: dict[str, np.ndarray]
    blocks: list[bytes]

    @override
    def split(self) -> tuple[dict[str, np.ndarray], CompressedFrames]:
        """Return the arrays that `PrioritizedTable` describes."""
        columns = {name: self.columns[name] for name in ("action", "reward", "discount")}
        columns["probability"] = self.columns["probability"].astype(np.float32)
        obs, next_obs = frame_numbers(self.columns["block"], self.columns["offset"]).swapaxes(0, 1)
        return columns, CompressedFrames(self.blocks, {"obs": obs, "next_obs": next_obs})


class PrioritizedReader(Reader):
    """This reader samples over all shards as if they were one table.

    Draws are split by the masses that the shards last reported. An item's probability is that of
    the draw as it was really made, so importance weights stay exact when a mass is out of date.
    """

    def __init__(self, shards: Shards, seed: int, batch_size: int, batches_per_call: int) -> None:
        self.shards = shards
        self._rng = np.random.default_rng(seed)
        self._updating: list[Future[Any]] = []
        self.statuses: list[Status] = []
        self._batches = self._draw(batch_size, batches_per_call)

    @override
    def take(self, count: int) -> list[PackedBatch]:
        return list(islice(self._batches, count))

    @override
    def metrics(self) -> dict[str, float]:
        return {
            "replay_items": sum(status.items for status in self.statuses),
            "dropped_priorities": sum(status.dropped_priorities for status in self.statuses),
        }

    def _draw(self, batch_size: int, batches_per_call: int) -> Iterator[PackedBatch]:
        """Yield batches for ever. The next call to the shards is in flight while these are used."""
        count = batch_size * batches_per_call
        self.statuses = [
            unless_lost(shard.call(PrioritizedShard.status)) or _LOST for shard in self.shards
        ]
        shares, calls = self._request(count)
        reply = None
        while True:
            # With no shard left, the few updates that were already granted repeat the last reply.
            for _ in range(2):  # the first may have gone to shards that are since lost
                fresh = self._receive(shares, calls, batch_size)
                shares, calls = self._request(count)
                if fresh is not None:
                    reply = fresh
                    break
            if reply is None:
                is_lost = any(status is _LOST for status in self.statuses)
                error = WorkerLostError if is_lost else PlayfieldError
                raise error("the replay holds nothing to learn from")
            columns, blocks = reply
            drawn = len(columns["key"])
            # A shard that emptied since it last reported leaves the call short.
            order = self._rng.permutation(drawn)[: drawn - drawn % batch_size]
            for rows in order.reshape(-1, batch_size):
                yield PackedBatch({name: column[rows] for name, column in columns.items()}, blocks)

    def _request(self, count: int) -> tuple[np.ndarray, list[Future[Any]]]:
        """Ask the shards for `count` draws in all. Return each shard's share, and the calls."""
        masses = np.array([status.mass for status in self.statuses])
        if not masses.any():
            masses = np.ones_like(masses)
        shares = masses / masses.sum()
        counts = self._rng.multinomial(count, shares).tolist()
        # A shard with no draws is asked too, for its mass.
        calls = [
            shard.call(PrioritizedShard.sample, n)
            for shard, n in zip(self.shards, counts, strict=True)
        ]
        return shares, calls

    def _receive(
        self, shares: np.ndarray, calls: list[Future[Any]], least: int
    ) -> tuple[dict[str, np.ndarray], list[bytes]] | None:
        """Return the replies' joined columns and blocks, or None with fewer than `least` draws."""
        parts: list[dict[str, np.ndarray]] = []
        blocks: list[bytes] = []
        for shard, call in enumerate(calls):
            sample: Sample | None
            sample, self.statuses[shard] = unless_lost(call) or (None, _LOST)
            if sample is not None:
                part = dict(sample.columns, shard=np.full(len(sample.columns["key"]), shard))
                part["probability"] = part["probability"] * shares[shard]
                part["block"] = part["block"] + len(blocks)
                parts.append(part)
                blocks += sample.blocks
        if sum(len(part["key"]) for part in parts) < least:
            return None
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, blocks

    @override
    def update(self, batches: Sequence[PackedBatch], priorities: np.ndarray) -> None:
        """Send one priority for each row of `batches`, without waiting for the shards."""
        self.flush()
        keys = np.concatenate([batch.columns["key"] for batch in batches])
        homes = np.concatenate([batch.columns["shard"] for batch in batches])
        highest = float(priorities.max())
        self._updating = [
            shard.call(
                PrioritizedShard.update, keys[homes == home], priorities[homes == home], highest
            )
            for home, shard in enumerate(self.shards)
        ]

    @override
    def flush(self) -> None:
        """Wait until the shards have every priority sent so far."""
        while self._updating:
            unless_lost(self._updating.pop())
