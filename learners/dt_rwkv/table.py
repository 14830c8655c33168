"""In fine-tuning, a batch mixes windows of the dataset with those of the agent's own episodes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from typing_extensions import override

from playfield.learners.dt_rwkv.relabelling import (
    EpisodeSampler,
    EpisodeShard,
    EpisodeWriter,
    Played,
    Relabelling,
)
from playfield.replay.datasets.tables.window_table import WindowReader, WindowTable
from playfield.replay.datasets.tables.windows import Windows
from playfield.replay.table import ReaderContext, ReplayTable, Shards


@dataclass(frozen=True)
class FinetuneTable(ReplayTable):
    """This is a replay of whole episodes beside a dataset. Its batches are a `WindowTable`'s."""

    windows: WindowTable
    stack: int
    online_share: float  # of each batch, once the shards are full
    relabelling: Relabelling

    @property
    @override
    def batch_steps(self) -> int:
        return self.windows.batch_size * self.windows.window_steps

    @property
    @override
    def reach(self) -> int:
        return 1

    @override
    def shard(self, rows: int, seed: int, incarnation: int) -> EpisodeShard:
        return EpisodeShard(rows, self.stack, self.windows.window_steps, self.relabelling, seed)

    @override
    def writer(self, shards: Shards, num_streams: int) -> EpisodeWriter:
        return EpisodeWriter(shards, num_streams)

    @override
    def reader(self, context: ReaderContext) -> "FinetuneReader":
        return FinetuneReader(self, context)


class FinetuneReader(WindowReader):
    """This reader fills from the dataset whatever part of a batch the shards cannot."""

    def __init__(self, table: FinetuneTable, context: ReaderContext) -> None:
        super().__init__(table.windows, context)
        self.shards = context.shards
        self._context = context
        self._most_online = math.ceil(table.online_share * self._size)
        per_call = self._most_online * context.batches_per_call
        self._sampler = EpisodeSampler(len(self.shards), context.seed + context.rank, per_call)
        self._online: Iterator[Played] = iter(())

    @override
    def take(self, count: int) -> Iterator[Windows]:
        has_asked = False
        for _ in range(count):
            played = list(islice(self._online, self._num_online()))
            if len(played) < max(self._num_online(), 1) and not has_asked:
                self._online = self._sampler.draw(self.shards)
                has_asked = True
                played += islice(self._online, max(self._num_online() - len(played), 0))
            windows = [each.window(self._context.obs) for each in played]
            yield Windows([*windows, *islice(self._windows, self._size - len(windows))])

    def _num_online(self) -> int:
        """Return how many windows of a batch the shards should give. That grows as they fill, since
        the first episodes are few and often the worst."""
        fill = min(1, self._sampler.steps.mean() / self._context.rows_per_shard)
        return math.ceil(self._most_online * fill)

    @override
    def metrics(self) -> dict[str, float]:
        return {"replay_items": int(self._sampler.steps.sum())}
