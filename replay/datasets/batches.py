"""One shuffled pass over a dataset, as batches of the observations that an agent sees."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from typing_extensions import override

from playfield.replay.datasets.dataset import Header, Listed
from playfield.replay.datasets.parts import Entry, Part
from playfield.replay.datasets.tables.shuffle import Shuffler, Stretch
from playfield.replay.datasets.tables.windows import Window
from playfield.replay.spec import ObsSpec

_POOL_BYTES = 256 << 20
_POOL_WINDOWS = 20_000  # for tiny frames, whose bytes are less than Python's own for each window
_POOL_STRETCHES = 64  # a batch is drawn from at least about this many places
_SHARE_WINDOWS = 1_000_000  # a shuffler lists all of its stretches, so it gets only this many

Batch = dict[str, Any]  # arrays, but for the `obs` of several views, which is a dict of them


@dataclass(frozen=True, slots=True)
class _Row:
    """A row of a batch is a window, with the rewards and the episode that it does not hold."""

    window: Window
    rewards: np.ndarray
    entry: Entry


class _RowShuffler(Shuffler):
    """This shuffler loads a `_Row` in place of each window."""

    def __init__(
        self, header: Header, episodes: Sequence[Listed], window_steps: int, pool_size: int
    ) -> None:
        super().__init__(header, header.obs, episodes, window_steps)
        self._header = header
        # A stretch decodes whole row groups, which a few short windows would hardly use.
        self._per_stretch: int = max(self._per_stretch, pool_size // _POOL_STRETCHES)

    def rows(self, seed: int, batch_size: int) -> Iterator[_Row]:
        """Return one epoch, in which neighbouring rows still come together."""
        return cast(Iterator[_Row], self.once(seed, batch_size))

    @override
    def _load(self, stretch: Stretch) -> list[Any]:
        part = Part(stretch.path, self._header.obs.frame_bytes, self._header.num_actions)
        windows = iter(super()._load(stretch))
        rows = []
        for entry, starts in stretch.cuts:
            own = list(islice(windows, len(starts)))
            groups, first = part.groups_with(
                entry, own[0].start, own[-1].start + len(own[-1].action)
            )
            rewards = part.rewards(groups)
            for window in own:
                start = window.start - first
                rows.append(_Row(window, rewards[start : start + len(window.action)].copy(), entry))
        return rows


def shuffled_batches(
    header: Header,
    episodes: Sequence[Listed],
    batch_size: int,
    window_steps: int,
    seed: int,
    drop_last: bool,
) -> Iterator[Batch]:
    """Yield each step of these episodes once. `Dataset.batches` describes a batch."""
    spec = header.obs
    rng = np.random.default_rng(seed)
    window_bytes = (spec.stack - 1 + window_steps) * spec.frame_bytes
    pool_size = min(_POOL_BYTES // window_bytes, _POOL_WINDOWS)

    def in_stretches() -> Iterator[_Row]:
        for share in _shares(episodes, window_steps, rng):
            shuffler = _RowShuffler(header, share, window_steps, pool_size)
            yield from shuffler.rows(int(rng.integers(2**63)), batch_size)

    mixed = _mix(in_stretches(), max(pool_size, batch_size), rng)
    while rows := list(islice(mixed, batch_size)):
        if len(rows) == batch_size or not drop_last:
            yield _collate(rows, spec, window_steps)


def _shares(
    episodes: Sequence[Listed], window_steps: int, rng: np.random.Generator
) -> Iterator[list[Listed]]:
    """Deal the episodes at random into shares of about `_SHARE_WINDOWS`, each in file order."""
    windows = sum(each.entry.steps // window_steps + 1 for each in episodes)
    for indices in np.array_split(rng.permutation(len(episodes)), windows // _SHARE_WINDOWS + 1):
        yield [episodes[index] for index in np.sort(indices)]


def _mix(rows: Iterable[_Row], pool_size: int, rng: np.random.Generator) -> Iterator[_Row]:
    """Yield the same rows, each drawn at random from a pool of those that have arrived."""
    remaining = iter(rows)
    pool = list(islice(remaining, pool_size))
    for row in remaining:
        place = rng.integers(pool_size)
        yield pool[place]
        pool[place] = row
    for place in rng.permutation(len(pool)):
        yield pool[place]


def _collate(rows: Sequence[_Row], spec: ObsSpec, window_steps: int) -> Batch:
    shape = len(rows), window_steps
    frames = np.zeros((len(rows), spec.stack - 1 + window_steps, spec.frame_bytes), np.uint8)
    for index, row in enumerate(rows):
        frames[index, : len(row.window.frames)] = row.window.frames
    mask = np.arange(window_steps) < np.array([[len(row.rewards)] for row in rows])

    def padded(pieces: list[np.ndarray], dtype: type) -> np.ndarray:
        array: np.ndarray = np.zeros(shape, dtype)
        array[mask] = np.concatenate(pieces)
        return array

    # Step t sees frames[t : t + stack]. This is a view, so the stacks are copied only once.
    stacked = sliding_window_view(frames, spec.stack, axis=1).swapaxes(2, 3)
    arrays = spec.to_arrays(stacked)
    for array in arrays.values():
        array[~mask] = 0

    starts = np.array([[row.window.start] for row in rows], np.int64)
    timestep = np.where(mask, starts + np.arange(window_steps), 0)
    is_last = mask & (timestep == np.array([[row.entry.steps - 1] for row in rows]))
    terminates = np.array([[row.entry.terminated] for row in rows])
    return {
        "obs": spec.as_observation(arrays),
        "action": padded([row.window.action for row in rows], np.int64),
        "reward": padded([row.rewards for row in rows], np.float32),
        "terminated": is_last & terminates,
        "truncated": is_last & ~terminates,
        "is_first": mask & (timestep == 0),
        "mask": mask,
        "return_to_go": padded([row.window.returns for row in rows], np.float32),
        "timestep": timestep,
    }
