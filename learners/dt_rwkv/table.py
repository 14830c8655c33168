"""A table of windows: from a dataset, and from the episodes that actors add, if there are any."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from playfield.learners.dt_rwkv.relabelling import (
    EpisodeSampler,
    EpisodeShard,
    EpisodeWriter,
    Played,
    Relabelling,
)
from playfield.replay.common.handle import Handle
from playfield.replay.datasets.dataset import Dataset, Selection
from playfield.replay.datasets.tables.windows import Windows
from playfield.replay.spec import ObsSpec
from playfield.replay.table import HELD_OUT_STEPS, PlainReader


@dataclass(frozen=True)
class WindowTable:
    dataset: str
    selection: Selection
    obs: ObsSpec
    window_steps: int
    batch_size: int
    batches_per_call: int
    capacity: int = 0  # steps in each shard
    online_windows: int = 0  # of each batch, once the shards are full
    learners: int = 1  # who each take `batch_size` windows
    relabelling: Relabelling = field(default_factory=Relabelling)

    def shard(self, seed: int, incarnation: int) -> EpisodeShard:
        return EpisodeShard(
            self.capacity, self.obs.stack, self.window_steps, self.relabelling, seed
        )

    def writer(self, shards: Sequence[Handle], num_streams: int) -> EpisodeWriter:
        return EpisodeWriter(shards, num_streams)

    def reader(self, shards: Sequence[Handle], seed: int, rank: int = 0) -> "WindowReader":
        return WindowReader(self, shards, seed, rank)


class WindowReader(PlainReader):
    def __init__(self, table: WindowTable, shards: Sequence[Handle], seed: int, rank: int) -> None:
        from playfield.replay.datasets.tables.shuffle import (
            Shuffler,  # only the learner needs pyarrow
        )

        self._table, dataset = table, Dataset(Path(table.dataset))
        training, self._held_out = (
            Shuffler(dataset.header, table.obs, episodes, table.window_steps)
            for episodes in dataset.split(table.selection)
        )
        self._offline = training.endless(seed, table.batch_size, rank, table.learners)
        per_call = table.online_windows * table.batches_per_call
        self.shards = shards
        self._sampler = EpisodeSampler(len(shards), seed + rank, per_call) if shards else None
        self._online: Iterator[Played] = iter(())

    def take(self, count: int) -> Iterator[Windows]:
        """Each batch is made when it is asked for, since its frames are not compressed."""
        table, asked = self._table, False
        for _ in range(count):
            played = list(islice(self._online, self._share()))
            if self._sampler and len(played) < max(self._share(), 1) and not asked:
                self._online, asked = self._sampler.draw(self.shards), True
                played += islice(self._online, max(self._share() - len(played), 0))
            windows = [each.window(table.obs) for each in played]
            yield Windows([*windows, *islice(self._offline, table.batch_size - len(windows))])

    def _share(self) -> int:
        """Of a batch's windows. It grows as the shards fill: the first games to end are few, and
        often the worst."""
        if not self._sampler:
            return 0
        fill = min(1, self._sampler.steps.mean() / self._table.capacity)
        return math.ceil(self._table.online_windows * fill)

    def held_out(self) -> Iterator[Windows]:
        """The same batches at each call."""
        size = self._table.batch_size
        windows, steps = self._held_out.once(0, size), 0
        while steps < HELD_OUT_STEPS and (batch := list(islice(windows, size))):
            steps += sum(len(window.action) for window in batch)
            yield Windows(batch)

    def metrics(self) -> dict[str, float]:
        return {"replay_items": int(self._sampler.steps.sum())} if self._sampler else {}
