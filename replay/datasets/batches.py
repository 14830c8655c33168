"""One shuffled pass over a dataset, as batches of the observations that an agent sees."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from playfield.replay.datasets.dataset import EpisodeRef, Header
from playfield.replay.datasets.tables.shuffle import Shuffler
from playfield.replay.datasets.tables.windows import Window
from playfield.replay.spec import ObsSpec

_POOL_BYTES = 256 << 20
_POOL_WINDOWS = 20_000  # for tiny frames, whose bytes are less than Python's own for each window
_POOL_STRETCHES = 64  # a batch is drawn from at least about this many places
_SHARE_WINDOWS = 1_000_000  # a shuffler lists all of its stretches, so it gets only this many

Batch = dict[str, Any]  # arrays, but for the `obs` of several views, which is a dict of them


def shuffled_batches(
    header: Header,
    episodes: Sequence[EpisodeRef],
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
    # A stretch decodes whole row groups, which a few short windows would hardly use.
    stretch_windows = pool_size // _POOL_STRETCHES

    def in_stretches() -> Iterator[Window]:
        for share in _shares(episodes, window_steps, rng):
            shuffler = Shuffler(header, spec, share, window_steps, stretch_windows)
            yield from shuffler.once(int(rng.integers(2**63)), batch_size)

    mixed = _mix(in_stretches(), max(pool_size, batch_size), rng)
    while windows := list(islice(mixed, batch_size)):
        if len(windows) == batch_size or not drop_last:
            yield _collate(windows, spec, window_steps)


def _shares(
    episodes: Sequence[EpisodeRef], window_steps: int, rng: np.random.Generator
) -> Iterator[list[EpisodeRef]]:
    """Deal the episodes at random into shares of about `_SHARE_WINDOWS`, each in file order."""
    windows = sum(each.entry.steps // window_steps + 1 for each in episodes)
    for indices in np.array_split(rng.permutation(len(episodes)), windows // _SHARE_WINDOWS + 1):
        yield [episodes[index] for index in np.sort(indices)]


def _mix(windows: Iterable[Window], pool_size: int, rng: np.random.Generator) -> Iterator[Window]:
    """Yield the same windows, each drawn at random from a pool of those that have arrived."""
    remaining = iter(windows)
    pool = list(islice(remaining, pool_size))
    for window in remaining:
        place = rng.integers(pool_size)
        yield pool[place]
        pool[place] = window
    for place in rng.permutation(len(pool)):
        yield pool[place]


def _collate(windows: Sequence[Window], spec: ObsSpec, window_steps: int) -> Batch:
    shape = len(windows), window_steps
    frames = np.zeros((len(windows), spec.stack - 1 + window_steps, spec.frame_bytes), np.uint8)
    for index, window in enumerate(windows):
        frames[index, : len(window.frames)] = window.frames
    lengths = np.array([[len(window.action)] for window in windows])
    mask = np.arange(window_steps) < lengths

    def padded(pieces: list[Any], dtype: type) -> np.ndarray:
        array: np.ndarray = np.zeros(shape, dtype)
        array[mask] = np.concatenate(pieces)
        return array

    # Step t sees frames[t : t + stack]. This is a view, so the stacks are copied only once.
    stacked = sliding_window_view(frames, spec.stack, axis=1).swapaxes(2, 3)
    arrays = spec.to_arrays(stacked)
    for array in arrays.values():
        array[~mask] = 0

    starts = np.array([[window.start] for window in windows], np.int64)
    timestep = np.where(mask, starts + np.arange(window_steps), 0)
    is_last = np.arange(window_steps) == lengths - 1
    return {
        "obs": spec.as_observation(arrays),
        "action": padded([window.action for window in windows], np.int64),
        "reward": padded([window.rewards for window in windows], np.float32),
        "terminated": is_last & np.array([[window.terminated] for window in windows]),
        "truncated": is_last & np.array([[window.truncated] for window in windows]),
        "is_first": mask & (timestep == 0),
        "mask": mask,
        "return_to_go": padded([window.returns for window in windows], np.float32),
        "timestep": timestep,
    }
