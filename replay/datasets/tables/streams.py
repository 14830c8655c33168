"""This table gives episodes in order and side by side, for a network that carries a state."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import DatasetFolder, EpisodeRef, Selection
from playfield.replay.spec import ObsSpec
from playfield.replay.table import HELD_OUT_STEPS, Reader, ReaderContext, Table, share_of_batch

Episodes = list[tuple[DatasetFolder, EpisodeRef]]


class Row(NamedTuple):
    """A row is one stack of frames, and the action that was taken there."""

    obs: list[np.ndarray]
    action: int
    is_first: bool


@dataclass(frozen=True)
class Stretches:
    """A batch is T + 1 rows of each of N streams. The last is also the first of the next batch."""

    rows: list[list[Row]]

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """Return the arrays that `StreamTable` describes."""
        by_step = list(zip(*self.rows, strict=True))
        obs = np.array([[row.obs for row in rows] for rows in by_step])
        action = np.array([[row.action for row in rows] for rows in by_step])
        first = np.array([[row.is_first for row in rows] for rows in by_step])
        return {"obs": obs, "action": action[:-1], "is_first": first[:-1], "mask": ~first[1:]}


@dataclass(frozen=True)
class StreamTable(Table):
    """This table reads whole episodes of the run's dataset and of its recordings, side by side.

    A batch is T = `window_steps` steps of N = `streams` episodes, and goes on where the last
    ended. It has `obs` (T + 1, N, stack, bytes), and these, each (T, N): `action`; `is_first`,
    where obs[t] opens an episode; and `mask`, which is false where obs[t] closes one.
    """

    selection: Selection
    streams: int
    window_steps: int
    held_out_steps: int = HELD_OUT_STEPS

    @override
    def reader(self, context: ReaderContext) -> "StreamReader":
        return StreamReader(self, context)


class StreamReader(Reader):
    """This reader takes the datasets as they are at the start of each phase."""

    def __init__(self, table: StreamTable, context: ReaderContext) -> None:
        self._table = table
        self._context = context
        self._streams = share_of_batch("streams", table.streams, context.learners)
        self._rng = np.random.default_rng([context.seed, context.rank])
        self.begin_phase(False, None)

    @override
    def begin_phase(self, is_read: bool, recorded: Path | None) -> None:
        """The whole selection applies to the user's dataset, and its hold-out to recordings."""
        selection = self._table.selection
        sources = (
            (self._context.dataset, selection),
            (recorded, Selection(None, selection.hold_out_every)),
        )
        training: Episodes = []
        self._held_out: Episodes = []
        for path, chosen in sources:
            if path is None:
                continue
            dataset = DatasetFolder(path)
            if dataset.parts():
                trained_on, held_out = dataset.split(chosen)
                training += [(dataset, each) for each in trained_on]
                self._held_out += [(dataset, each) for each in held_out]
        if is_read and not training:
            raise InputError(
                f"{recorded} has no episode to learn from; name the run's with --record"
            )
        epochs = (self._rng.permutation(len(training)).tolist() for _ in count())
        self._batches = self._side_by_side(training[index] for index in chain.from_iterable(epochs))

    @override
    def take(self, count: int) -> Iterator[Stretches]:
        return islice(self._batches, count)

    @override
    def held_out(self) -> Iterator[Stretches]:
        """Return batches of whole episodes, spread evenly from the oldest to the newest."""
        steps = sum(listed.entry.steps for _, listed in self._held_out)
        stride = steps // self._table.held_out_steps + 1
        return self._side_by_side(iter(self._held_out[::stride]))

    def _side_by_side(
        self, episodes: Iterator[tuple[DatasetFolder, EpisodeRef]]
    ) -> Iterator[Stretches]:
        """A stream takes the next episode when its own ends. With none left, it is padded."""
        length = self._table.window_steps + 1
        streams = [chain.from_iterable(map(self._rows, episodes)) for _ in range(self._streams)]
        rows: list[list[Row]] = [[] for _ in streams]
        while True:
            for own, stream in zip(rows, streams, strict=True):
                own += islice(stream, length - len(own))
            longest = max(rows, key=len)
            if len(longest) <= 1:
                return
            blank = Row(longest[0].obs, action=0, is_first=True)
            yield Stretches([own + [blank] * (length - len(own)) for own in rows])
            rows = [own[length - 1 :] for own in rows]

    def _rows(self, found: tuple[DatasetFolder, EpisodeRef]) -> Iterator[Row]:
        dataset, listed = found
        episode = dataset.episode(listed)
        stack: list[np.ndarray] = []
        actions = [*episode.actions.tolist(), 0]
        for step, frame in enumerate(chain.from_iterable(episode.all_frames())):
            stack = [*stack[1:], frame] if step else [frame] * self._context.obs.stack
            yield Row(stack, actions[step], is_first=step == 0)
