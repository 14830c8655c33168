"""This table gives shuffled windows of consecutive steps from a dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from typing_extensions import override

from playfield.replay.datasets.dataset import DatasetFolder, Selection
from playfield.replay.datasets.tables.windows import Steps, Window, Windows
from playfield.replay.table import HELD_OUT_STEPS, Reader, ReaderContext, Table, share_of_batch


@dataclass(frozen=True)
class WindowTable(Table):
    """This table gives windows of the run's dataset. `Steps.decode` describes a batch.

    Without `stacked`, it is `Windows.decode` that does. Each frame then reaches the device once.
    """

    selection: Selection
    batch_size: int
    window_steps: int
    gamma: float = 1
    stacked: bool = True

    @override
    def reader(self, context: ReaderContext) -> "WindowReader":
        return WindowReader(self, context)


class WindowReader(Reader):
    """The learners share out each epoch. A batch is made only when it is asked for, since its
    frames are not compressed."""

    def __init__(self, table: WindowTable, context: ReaderContext) -> None:
        from playfield.replay.datasets.tables.shuffle import Shuffler  # which loads pyarrow

        assert context.dataset is not None
        dataset = DatasetFolder(context.dataset)
        trained_on, held_out = dataset.split(table.selection)
        training = Shuffler(dataset.header, context.obs, trained_on, table.window_steps)
        self._held_out = Shuffler(dataset.header, context.obs, held_out, table.window_steps)
        self._table = table
        self._size = share_of_batch("batch_size", table.batch_size, context.learners)
        self._windows = training.endless(context.seed, self._size, context.rank, context.learners)

    @override
    def take(self, count: int) -> Iterator[Windows]:
        for _ in range(count):
            yield self._batch(list(islice(self._windows, self._size)))

    @override
    def held_out(self) -> Iterator[Windows]:
        windows = self._held_out.once(0, self._size)  # the same at each call
        steps = 0
        while steps < HELD_OUT_STEPS:
            batch = list(islice(windows, self._size))
            if not batch:
                return
            steps += sum(len(window.action) for window in batch)
            yield self._batch(batch)

    def _batch(self, windows: list[Window]) -> Windows:
        return Steps(windows, self._table.gamma) if self._table.stacked else Windows(windows)
