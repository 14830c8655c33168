"""Episodes in the order of their steps, side by side, for a network that carries a state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np

from playfield.replay.common.errors import InputError
from playfield.replay.common.handle import Handle
from playfield.replay.datasets.dataset import Dataset, Listed, Selection
from playfield.replay.queue import QueueTable
from playfield.replay.spec import ObsSpec
from playfield.replay.table import Packed, PlainReader

Row = tuple[list[np.ndarray], int, bool]  # a stack, the action taken there, and whether it opens
Episodes = list[tuple[Dataset, Listed]]


@dataclass(frozen=True)
class Stretches:
    """T + 1 rows of each of N streams. The last is also the first of the next batch."""

    rows: list[list[Row]]

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """`obs` (T + 1, N, stack, bytes), and (T, N): `action`; `first`, where obs[t] opens an
        episode; and `mask`, which is false where obs[t] closes one."""
        obs, action, first = (
            np.array([[row[column] for row in rows] for rows in zip(*self.rows, strict=True)])
            for column in range(3)
        )
        return {"obs": obs, "action": action[:-1], "first": first[:-1], "mask": ~first[1:]}


@dataclass(frozen=True)
class StreamTable(QueueTable):
    """A queue for the phases with actors, and streams from datasets for the others."""

    selection: Selection
    stack: int
    streams: int
    window_steps: int
    held_out_steps: int

    def reader(self, shards: Sequence[Handle], seed: int, rank: int = 0) -> Any:
        return StreamReader(self, shards, seed, rank)


class StreamReader(PlainReader):
    def __init__(self, table: StreamTable, shards: Sequence[Handle], seed: int, rank: int) -> None:
        self._table, self.shards, self._rng = table, shards, np.random.default_rng([seed, rank])
        self._queue = QueueTable.reader(table, shards, seed, rank)
        self._batches: Iterator[Stretches] | None = None
        self._held_out: Episodes = []

    def begin(self, reads: bool, given: Path | None, own: Path) -> None:
        """A phase that `reads` takes its batches from the datasets as they are now. The selection
        applies to the one that the user gave; of the run's `own`, only the hold-out."""
        training: Episodes = []
        self._held_out, selection = [], self._table.selection
        for path, chosen in ((given, selection), (own, Selection(None, selection.hold_out_every))):
            if path and (dataset := Dataset(path)).parts():
                for side, listed in zip(
                    (training, self._held_out), dataset.split(chosen), strict=True
                ):
                    side += [(dataset, each) for each in listed]
        if reads and not training:
            raise InputError(f"{own} has no episode to learn from; name the run's with --record")
        epochs = (self._rng.permutation(len(training)).tolist() for _ in count())
        endless = (training[index] for index in chain.from_iterable(epochs))
        self._batches = self._side_by_side(endless) if reads else None

    def take(self, count: int) -> Sequence[Packed] | Iterator[Packed]:
        self._queue.shards = self.shards
        return islice(self._batches, count) if self._batches else self._queue.take(count)

    def held_out(self) -> Iterator[Stretches]:
        """Whole episodes, evenly from the oldest to the newest."""
        steps = sum(listed.entry.steps for _, listed in self._held_out)
        return self._side_by_side(iter(self._held_out[:: steps // self._table.held_out_steps + 1]))

    def _side_by_side(self, episodes: Iterator[tuple[Dataset, Listed]]) -> Iterator[Stretches]:
        """A stream takes the next episode when its own ends. With none left, it is padded."""
        length = self._table.window_steps + 1
        streams = [
            chain.from_iterable(map(self._rows, episodes)) for _ in range(self._table.streams)
        ]
        rows: list[list[Row]] = [[] for _ in streams]
        while True:
            for own, stream in zip(rows, streams, strict=True):
                own += islice(stream, length - len(own))
            if len(longest := max(rows, key=len)) <= 1:
                return
            blank = longest[0][0], 0, True
            yield Stretches([own + [blank] * (length - len(own)) for own in rows])
            rows = [own[length - 1 :] for own in rows]

    def _rows(self, found: tuple[Dataset, Listed]) -> Iterator[Row]:
        episode, stack = found[0].episode(found[1]), list[np.ndarray]()
        actions = [*episode.actions.tolist(), 0]
        for step, frame in enumerate(chain.from_iterable(episode.all_frames())):
            stack = [*stack[1:], frame] if step else [frame] * self._table.stack
            yield stack, actions[step], step == 0
