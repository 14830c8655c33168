"""The library's `Dataset`: whole episodes and shuffled batches, as NumPy arrays."""

import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, SupportsIndex, overload

import numpy as np
from typing_extensions import override

from playfield.replay.common.errors import InputError
from playfield.replay.common.stores import local_path
from playfield.replay.common.text import printable
from playfield.replay.datasets.batches import Batch, shuffled_batches
from playfield.replay.datasets.dataset import DatasetFolder, EpisodeRef
from playfield.replay.datasets.episode import Episode
from playfield.replay.spec import Observation


class EpisodeData(NamedTuple):
    """An episode has T steps. Action t is taken at observation t, and leads to reward t.

    `observations` holds T + 1 single frames, as (T + 1, C, H, W) or (T + 1, D), in a dict by name
    if there are several views. If the source did not keep the last, it repeats the one before.
    """

    observations: Observation
    actions: np.ndarray  # (T,) int64
    rewards: np.ndarray  # (T,) float32
    terminated: bool
    truncated: bool  # any episode that did not terminate
    unfinished: bool  # its recording stopped first, so its return is not known
    score: float  # the env's own where it has one, or else the sum of rewards


class Dataset(Sequence[EpisodeData]):
    """A dataset is a sequence of episodes, each read from disk when it is asked for.

    `path` is a folder, or a URI whose files are then copied to a temporary one. Episodes that are
    recorded later are not seen. Opening checks every byte against its checksum, unless `verify` is
    false; damage then shows only in what is read. Errors are an InputError that names the file.
    """

    def __init__(self, path: str | os.PathLike[str], *, verify: bool = True) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path = {path!r}: should be a dataset's folder or URI")
        self._place = os.fspath(path)
        self._folder = DatasetFolder(local_path(os.path.expanduser(self._place)).absolute())
        self._header = self._folder.header
        self._episodes = self._folder.listed()
        if verify:
            self._folder.verify()

    @property
    def env(self) -> str | None:
        """Return the id of the env that was played, or None if an import could not tell."""
        return self.env_settings.get("env")

    @property
    def env_settings(self) -> dict[str, Any]:
        """Return the settings that rebuild the env, which are empty if it is not known."""
        return dict(self._header.env or {})

    @property
    def source(self) -> str:
        """Return a description of who played."""
        return self._header.source

    @property
    def clipped_rewards(self) -> bool:
        """Return whether the source clipped its rewards. Playfield records them raw."""
        return self._header.clipped_rewards

    @property
    def num_actions(self) -> int:
        """Return the number of actions, which count from 0."""
        return self._header.num_actions

    @property
    def frame_stack(self) -> int:
        """Return the number of frames that an agent sees at once."""
        return self._header.obs.stack

    @property
    def view_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return each view's shape in a single frame, as episodes have it: (C, H, W) or (D,)."""
        return {view.name: view.shape for view in self._header.obs.views}

    @property
    def observation_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return each view's stacked shape, as batches have it: (stack * C, H, W), (stack * D,)."""
        return self._header.obs.observation_shapes

    @property
    def total_steps(self) -> int:
        """Return the number of steps in all episodes."""
        return int(self.lengths.sum())

    @property
    def lengths(self) -> np.ndarray:
        """Return each episode's number of steps, without reading the episodes."""
        return np.array([each.entry.steps for each in self._episodes], np.int64)

    @property
    def returns(self) -> np.ndarray:
        """Return each episode's sum of rewards, which is only that so far if it is unfinished."""
        return np.array([each.entry.total_reward for each in self._episodes], np.float64)

    @property
    def unfinished(self) -> np.ndarray:
        """Return for each episode whether its recording stopped before it ended."""
        return np.array([each.entry.unfinished for each in self._episodes], bool)

    @override
    def __repr__(self) -> str:
        return (
            f"<Dataset {printable(self._place)}: env={self.env!r}, episodes={len(self)}, "
            f"total_steps={self.total_steps}, view_shapes={self.view_shapes}, "
            f"frame_stack={self.frame_stack}, num_actions={self.num_actions}>"
        )

    @override
    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, index: SupportsIndex) -> EpisodeData: ...

    @overload
    def __getitem__(self, index: slice) -> list[EpisodeData]: ...

    @override
    def __getitem__(self, index: SupportsIndex | slice) -> EpisodeData | list[EpisodeData]:
        if isinstance(index, slice):
            return [self._read(listed) for listed in self._episodes[index]]
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"there is no episode {number} in a dataset of {len(self):,}")
        return self._read(self._episodes[number])

    def batches(
        self,
        batch_size: int,
        window: int = 1,
        seed: int = 0,
        *,
        episodes: Iterable[int] | np.ndarray | None = None,
        drop_last: bool = False,
    ) -> Iterator[Batch]:
        """Return one shuffled pass over the steps, in memory that does not grow with their number.

        A row is up to `window` consecutive steps of one episode, padded at its end with zeros.
        `seed` decides the order and where episodes are cut, so give each epoch its own. `episodes`
        limits the pass to those indices, or to a boolean mask. The last batch may have fewer rows,
        unless `drop_last` leaves it out.

        A batch is a dict. `obs` is (B, T, *shape) for a shape of `observation_shapes`, in a dict by
        name if there are several views. The others are (B, T):

            action, reward         taken at `obs`, and received for it
            terminated, truncated  whether that action ended the episode
            is_first               whether `obs` is the episode's first
            mask                   false in the padding
            return_to_go           the undiscounted sum of this reward and the episode's later ones
            timestep               the step's number in its episode
        """
        _check_integer("batch_size", batch_size, least=1)
        _check_integer("window", window, least=1)
        _check_integer("seed", seed, least=0)
        chosen = self._episodes if episodes is None else self._choose(episodes)
        return shuffled_batches(
            self._header, chosen, int(batch_size), int(window), int(seed), drop_last
        )

    def _choose(self, episodes: Iterable[int] | np.ndarray) -> list[EpisodeRef]:
        try:
            indices = np.array(list(episodes))
            numbers = np.arange(len(self))[indices] if indices.size else indices
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"episodes should be indices or a boolean mask of the dataset's {len(self):,}: "
                f"{error}"
            ) from error
        return [self._episodes[number] for number in np.unique(numbers)]

    def _read(self, listed: EpisodeRef) -> EpisodeData:
        episode = self._folder.episode(listed)
        return EpisodeData(
            observations=self._observations(episode),
            actions=episode.actions.astype(np.int64),
            rewards=episode.rewards.astype(np.float32),
            terminated=episode.terminated,
            truncated=not episode.terminated,
            unfinished=episode.unfinished,
            score=listed.entry.score,
        )

    def _observations(self, episode: Episode) -> Observation:
        """Unpack a piece at a time, since a long episode's frames may not fit in memory twice."""
        unstacked = replace(self._header.obs, stack=1)
        arrays = {
            view.name: np.empty((len(episode.actions) + 1, *view.shape), view.dtype)
            for view in unstacked.views
        }
        start = 0
        for frames in episode.all_frames():
            for name, piece in unstacked.to_arrays(frames[:, None]).items():
                arrays[name][start : start + len(frames)] = piece
            start += len(frames)
        return unstacked.as_observation(arrays)


def _check_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} = {value!r}: should be an integer of at least {least}")
