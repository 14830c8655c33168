"""A shuffler gives windows from a dataset of any size, in a fixed amount of memory.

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
from playfield.replay.datasets.dataset import EpisodeRef, Header
from playfield.replay.datasets.parts import Entry, Part
from playfield.replay.datasets.tables.windows import Window, frames_of, returns_to_go
from playfield.replay.spec import ObsSpec

# A stretch and the pool each end at whichever of their two limits is reached first.
_STRETCH_BYTES = 4 << 20
_STRETCH_WINDOWS = 20
_POOL_BYTES = 256 << 20
_POOL_BATCHES = 64
_THREADS = 8  # only a GPU takes windows fast enough to keep more than one busy
Episodes = Sequence[EpisodeRef]


class Stretch(NamedTuple):
    """A stretch lists windows from one file: for each episode, the steps at which they start."""

    path: Path
    cuts: list[tuple[Entry, range]]


class Shuffler:
    """The shuffler reads the windows of some episodes in random order."""

    def __init__(
        self,
        header: Header,
        obs: ObsSpec,
        episodes: Episodes,
        window_steps: int,
        min_stretch_windows: int = 1,
    ) -> None:
        """`obs` is the header's, but for its stack. Longer stretches read faster, and mix less."""
        self._num_actions = header.num_actions
        self._obs = obs
        self._episodes = episodes
        self._length = window_steps
        self._window_bytes = (window_steps + obs.stack - 1) * obs.frame_bytes
        fitting = min(_STRETCH_BYTES // self._window_bytes, _STRETCH_WINDOWS)
        self._per_stretch = max(fitting, min_stretch_windows, 1)
        self._later: dict[tuple[Path, int], np.ndarray] = {}

    def endless(
        self, seed: int, batch_size: int, rank: int = 0, ranks: int = 1
    ) -> Iterator[Window]:
        """Yield windows for ever. The ranks of learners with one seed share out each epoch."""
        epochs = chain.from_iterable(self._epoch(np.random.default_rng([seed, n])) for n in count())
        windows = self._load_all(islice(epochs, rank, None, ranks), batch_size)
        size = min(_POOL_BYTES // self._window_bytes, _POOL_BATCHES * batch_size)
        pool = list(islice(windows, max(size, batch_size)))
        rng = np.random.default_rng([seed, rank])
        for window in windows:
            place = rng.integers(len(pool))
            drawn = pool[place]
            pool[place] = window
            yield drawn

    def once(self, seed: int, batch_size: int) -> Iterator[Window]:
        """Return one epoch. It has no pool, so the windows of a stretch come together."""
        return self._load_all(self._epoch(np.random.default_rng(seed)), batch_size)

    def _load_all(self, stretches: Iterable[Stretch], batch_size: int) -> Iterator[Window]:
        ahead = 2 * batch_size // self._per_stretch + 2
        return chain.from_iterable(prefetch(stretches, self._load, ahead, _THREADS))

    def _epoch(self, rng: np.random.Generator) -> Iterator[Stretch]:
        stretches: list[Stretch] = []
        room = 0  # in the newest stretch
        length = self._length
        offsets = rng.integers(length, size=len(self._episodes)).tolist()
        for (_, path, entry), offset in zip(self._episodes, offsets, strict=True):
            # The first window starts before the episode does, and is cut short.
            starts = range(-offset, entry.steps, length)
            while starts:
                if not room or stretches[-1].path != path:
                    stretches.append(Stretch(path, []))
                    room = self._per_stretch
                own = starts[:room]
                starts = starts[room:]
                stretches[-1].cuts.append((entry, own))
                room -= len(own)
        return (stretches[index] for index in rng.permutation(len(stretches)))

    def _load(self, stretch: Stretch) -> list[Window]:
        part = Part(stretch.path, self._obs.frame_bytes, self._num_actions)
        windows = []
        for entry, starts in stretch.cuts:
            edges = np.array([*starts, starts[-1] + self._length]).clip(0, entry.steps).tolist()
            groups, first = part.groups_with(entry, edges[0] - self._obs.stack + 1, edges[-1])
            frames, action, rewards = part.steps(groups)
            returns = returns_to_go(rewards) + self._reward_after(part, entry, groups.stop)
            for start, stop in pairwise(edges):
                own = slice(start - first, stop - first)
                ends_episode = stop == entry.steps
                window = Window(
                    start,
                    frames[frames_of(start, stop, self._obs.stack) - first],
                    action[own].copy(),
                    returns[own].copy(),
                    rewards=rewards[own].copy(),
                    terminated=ends_episode and entry.terminated,
                    truncated=ends_episode and not entry.terminated,
                )
                windows.append(window)
        return windows

    def _reward_after(self, part: Part, entry: Entry, group: int) -> float:
        """Return the episode's reward from this row group on. The sums are kept, since a long
        episode has hundreds of groups."""
        if group == entry.first_group + entry.groups:
            return 0
        key = part.path, entry.first_group
        if key not in self._later:
            self._later[key] = returns_to_go(part.group_rewards(entry))
        return float(self._later[key][group - entry.first_group])
