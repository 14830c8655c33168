"""Minari datasets, read and written through the `minari` library."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage.datasets_root_dir import get_dataset_path

from replay.dataset import Header
from replay.episode import Episode
from replay.errors import InputError, describe
from replay.spec import ObsSpec, View

_HEADER_KEY = "playfield"  # in an export's metadata, so that it comes back exactly
_PIECE_ROWS = 256


def write(path: Path, header: Header, episodes: Iterable[Episode]) -> None:
    """`path` is named as Minari wants, NAME-vN."""
    obs, single = header.obs, len(header.obs.views) == 1
    boxes: dict[str, spaces.Space[Any]] = {_key(view): _space(view) for view in obs.views}
    storage = MinariStorage.new(
        path / "data",
        boxes[_key(obs.views[0])] if single else spaces.Dict(boxes),
        spaces.Discrete(header.num_actions),
        jpeg_encoding=False,
    )
    storage.update_metadata(
        {
            "dataset_id": path.name,
            "minari_version": minari.__version__,
            "algorithm_name": header.source,
            _HEADER_KEY: header.model_dump_json(),
        }
    )

    def buffer(episode: Episode) -> EpisodeBuffer:
        arrays = obs.unpack(np.concatenate(list(episode.all_frames())))
        seen: Any = {_key(view): _channels_last(view, arrays[view.name]) for view in obs.views}
        steps = len(episode.actions)
        ends: Any = np.arange(steps) == steps - 1
        actions: Any = episode.actions.astype(np.int64)
        rewards: Any = episode.rewards
        return EpisodeBuffer(
            observations=seen[_key(obs.views[0])] if single else seen,
            actions=actions,
            rewards=rewards,
            terminations=ends & episode.terminated,
            truncations=ends & (not episode.terminated),
        )

    storage.update_episodes(map(buffer, episodes))


def check_name(path: Path) -> None:
    if not re.fullmatch(r"[-\w]+-v\d+", path.name):
        raise InputError(f"{path}: Minari needs a name such as pong-v0")


def _key(view: View) -> str:
    return view.name.replace("/", ".")  # HDF5 would make a group of it


def _channels_last(view: View, array: np.ndarray) -> np.ndarray:
    if not view.is_image:
        return array
    return array[:, 0] if view.shape[0] == 1 else array.transpose(0, 2, 3, 1)


def _space(view: View) -> spaces.Box:
    shape = _channels_last(view, np.empty((0, *view.shape))).shape[1:]
    if view.is_image:
        return spaces.Box(0, 1 if view.binary else 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def pack_export(obs: ObsSpec, observations: list[Any]) -> np.ndarray:
    """The frames that `write` made these observations of."""
    arrays = {}
    for view in obs.views:
        array = np.stack(
            [each[_key(view)] if len(obs.views) > 1 else each for each in observations]
        )
        arrays[view.name] = array.transpose(0, 3, 1, 2) if array.ndim == 4 else array
    return obs.pack(arrays)


class Source:
    """A dataset's folder, its `data` folder, or the id of one that Minari has downloaded."""

    def __init__(self, source: Path) -> None:
        folder = source if source.exists() else get_dataset_path(str(source))
        self.path = folder / "data" if (folder / "data").is_dir() else folder
        if not (self.path / "metadata.json").is_file():
            raise InputError(f"{source} is not a Minari dataset: it has no data/metadata.json")
        with self._reading():
            metadata = MinariStorage.read_raw_metadata(self.path)
            if not {"observation_space", "action_space"} <= metadata.keys():
                # To find them, Minari would run whatever code the file names.
                raise InputError(f"{self.path / 'metadata.json'} does not give its spaces")
            self.dataset = minari.MinariDataset(self.path)
            own = metadata.get(_HEADER_KEY)
            self.exported_header = Header.model_validate_json(own) if own else None
        actions = self.dataset.action_space
        if not isinstance(actions, spaces.Discrete):
            raise InputError(f"{source} has actions {actions}; only Discrete actions are supported")
        self.num_actions, self._first_action = int(actions.n), int(actions.start)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Minari asserts, and passes on whatever its storage raises
            files = ", ".join(sorted(each.name for each in self.path.glob("*.*")))
            raise InputError(f"cannot read {self.path} ({files}): {describe(error)}") from error

    def episodes(
        self, pack: Callable[[list[Any]], np.ndarray], last_frames: bool
    ) -> Iterator[Episode]:
        """`pack` turns observations into frames, which can be read once. An episode with
        neither flag is truncated."""

        def frames(held: list[Any], count: int) -> Iterator[np.ndarray]:
            observations = held.pop()  # freed with this generator, before the next are decoded
            with self._reading():
                for start in range(0, count, _PIECE_ROWS):
                    rows = range(start, min(start + _PIECE_ROWS, count))
                    yield pack([_row(observations, t) for t in rows])

        def read(index: int) -> Episode | None:
            each = self.dataset[index]
            actions = np.asarray(each.actions).ravel().astype(np.int64) - self._first_action
            rewards = np.asarray(each.rewards, np.float64).ravel()
            if not len(actions):
                return None
            if problem := self._problem(each, actions, rewards):
                raise InputError(f"episode {each.id} of {self.path} {problem}")
            own = partial(frames, [each.observations], len(actions) + last_frames)
            return Episode(actions, rewards, bool(each.terminations[-1]), own)

        with self._reading():
            yield from filter(None, map(read, range(len(self.dataset))))

    def _problem(self, episode: Any, actions: np.ndarray, rewards: np.ndarray) -> str | None:
        steps = len(actions)
        lengths = {len(each) for each in (rewards, episode.terminations, episode.truncations)}
        if lengths != {steps} or _lengths(episode.observations) != {steps + 1}:
            return f"should have {steps} rewards and flags, and {steps + 1} observations"
        if not 0 <= actions.min() <= actions.max() < self.num_actions:
            return f"has an action outside {self.dataset.action_space}"
        return None if np.isfinite(rewards).all() else "has a reward that is not finite"


def _row(observations: Any, t: int) -> Any:
    if isinstance(observations, dict):
        return {key: _row(each, t) for key, each in observations.items()}
    if isinstance(observations, tuple):
        return tuple(_row(each, t) for each in observations)
    return observations[t]


def _lengths(observations: Any) -> set[int]:
    if not isinstance(observations, dict | tuple):
        return {len(observations)}
    parts = observations.values() if isinstance(observations, dict) else observations
    return {length for each in parts for length in _lengths(each)}
