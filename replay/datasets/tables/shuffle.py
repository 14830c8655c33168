"""Shuffled windows from a dataset of any size, in a fixed amount of memory.

Each epoch cuts every episode into windows at a new offset, so it has each step exactly once.
Reading one row decodes its whole row group, so neighbouring windows are read together, as a
stretch. The stretches come in random order, and a pool mixes their windows.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from playfield.replay.common.prefetch import prefetch
from playfield.replay.datasets.dataset import Header, Listed
from playfield.replay.datasets.parts import Entry, Part
from playfield.replay.datasets.tables.windows import Window, frames_of, returns_to_go
from playfield.replay.spec import ObsSpec

_STRETCH_BYTES, _STRETCH_WINDOWS = 4 << 20, 20  # the first that is reached
_POOL_BYTES, _POOL_BATCHES = 256 << 20, 64
_THREADS = 8  # only a GPU takes windows fast enough to keep more than one busy
Episodes = Sequence[Listed]


class Stretch(NamedTuple):
    """Windows from one file: for each episode, the steps at which they start."""

    path: Path
    cuts: list[tuple[Entry, range]]


class Shuffler:
    def __init__(self, header: Header, obs: ObsSpec, episodes: Episodes, window_steps: int) -> None:
        """`obs` is the header's, but for its stack."""
        self._num_actions, self._obs = header.num_actions, obs
        self._episodes, self._length = episodes, window_steps
        self._window_bytes = (window_steps + obs.stack - 1) * obs.frame_bytes
        self._per_stretch = min(max(_STRETCH_BYTES // self._window_bytes, 1), _STRETCH_WINDOWS)
        self._later: dict[tuple[Path, int], np.ndarray] = {}

    def endless(
        self, seed: int, batch_size: int, rank: int = 0, ranks: int = 1
    ) -> Iterator[Window]:
        """Learners with the same seed and different ranks share out each epoch."""
        epochs = chain.from_iterable(self._epoch(np.random.default_rng([seed, n])) for n in count())
        windows = self._load_all(islice(epochs, rank, None, ranks), batch_size)
        size = min(_POOL_BYTES // self._window_bytes, _POOL_BATCHES * batch_size)
        pool, rng = (
            list(islice(windows, max(size, batch_size))),
            np.random.default_rng([seed, rank]),
        )
        for window in windows:
            place = rng.integers(len(pool))
            drawn, pool[place] = pool[place], window
            yield drawn

    def once(self, seed: int, batch_size: int) -> Iterator[Window]:
        """One epoch, with no pool."""
        return self._load_all(self._epoch(np.random.default_rng(seed)), batch_size)

    def _load_all(self, stretches: Iterable[Stretch], batch_size: int) -> Iterator[Window]:
        ahead = 2 * batch_size // self._per_stretch + 2
        return chain.from_iterable(prefetch(stretches, self._load, ahead, _THREADS))

    def _epoch(self, rng: np.random.Generator) -> Iterator[Stretch]:
        stretches: list[Stretch] = []
        room, length = 0, self._length
        offsets = rng.integers(length, size=len(self._episodes)).tolist()
        for (_, path, entry), offset in zip(self._episodes, offsets, strict=True):
            # The first window starts before the episode does, and is cut short.
            starts = range(-offset, entry.steps, length)
            while starts:
                if not room or stretches[-1].path != path:
                    stretches.append(Stretch(path, []))
                    room = self._per_stretch
                own, starts = starts[:room], starts[room:]
                stretches[-1].cuts.append((entry, own))
                room -= len(own)
        return (stretches[index] for index in rng.permutation(len(stretches)))

    def _load(self, stretch: Stretch) -> list[Window]:
        part, windows = Part(stretch.path, self._obs.frame_bytes, self._num_actions), []
        for entry, starts in stretch.cuts:
            edges = np.array([*starts, starts[-1] + self._length]).clip(0, entry.steps).tolist()
            groups, first = part.groups_with(entry, edges[0] - self._obs.stack + 1, edges[-1])
            frames, action, rewards = part.steps(groups)
            returns = returns_to_go(rewards) + self._reward_after(part, entry, groups.stop)
            for start, stop in pairwise(edges):
                own = slice(start - first, stop - first)
                seen = frames[frames_of(start, stop, self._obs.stack) - first]
                windows.append(Window(start, seen, action[own].copy(), returns[own].copy()))
        return windows

    def _reward_after(self, part: Part, entry: Entry, group: int) -> float:
        """From this row group on. The sums are kept: a long episode has hundreds of groups."""
        if group == entry.first_group + entry.groups:
            return 0
        if (key := (part.path, entry.first_group)) not in self._later:
            self._later[key] = returns_to_go(part.group_rewards(entry))
        return float(self._later[key][group - entry.first_group])
