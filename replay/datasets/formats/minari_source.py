"""A Minari dataset, read through the `minari` library."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage, is_image_space
from minari.storage.datasets_root_dir import get_dataset_path

from playfield.replay.common.errors import InputError, describe
from playfield.replay.datasets.dataset import Header, parse_header
from playfield.replay.datasets.episode import Episode
from playfield.replay.datasets.formats.minari import OWN_KEY, Notes, space_of
from playfield.replay.datasets.formats.spaces import Actions, leaves, map_leaves, pick

_PIECE_ROWS = 256
Pack = Callable[[list[Any]], np.ndarray]  # from observations to frames
Stored = dict[str, Any]  # an episode, as Minari's storage gives it


class Source:
    """A source is opened by its folder, its `data` folder, or an id that Minari has downloaded."""

    def __init__(self, source: Path) -> None:
        folder = source if source.exists() else get_dataset_path(str(source))
        self.path = folder / "data" if (folder / "data").is_dir() else folder
        self._metadata_file = self.path / "metadata.json"
        if not self._metadata_file.is_file():
            raise InputError(f"{source} is not a Minari dataset: it has no data/metadata.json")
        with self._reading():
            metadata = MinariStorage.read_raw_metadata(self.path)
            if not {"observation_space", "action_space"} <= metadata.keys():
                # To find them, Minari would run whatever code the file names.
                raise InputError(f"{self._metadata_file} does not give its spaces")
            if metadata.get("data_format") == "hdf5":
                _refuse_links(self.path / "main_data.hdf5")
            self.dataset = minari.MinariDataset(self.path)
            actions = self.dataset.action_space
            if not isinstance(actions, spaces.Discrete):
                raise InputError(
                    f"{source} has actions {actions}; only Discrete actions are supported"
                )
            self.actions = actions
            self.observations = self.dataset.observation_space
            own = metadata.get(OWN_KEY)
            self.exported_header = self._own_header(own) if own else None
        self.has_jpeg = False  # among the episodes read so far
        self._marks_ends = False

    def _own_header(self, text: str) -> Header:
        """Return the header that an export of Playfield's carries, if it fits the spaces."""
        header = parse_header(text, self._metadata_file)
        actions: Actions = spaces.Discrete(header.num_actions)
        if (space_of(header.obs), actions) != (self.observations, self.actions):
            raise InputError(f"{self._metadata_file} has other spaces than its Playfield header")
        return header.model_copy(update={"recorded_by": None})

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Minari asserts, and passes on whatever its storage raises
            files = ", ".join(sorted(each.name for each in self.path.glob("*.*")))
            raise InputError(f"cannot read {self.path} ({files}): {describe(error)}") from error

    def longest_episode(self) -> int:
        """Return the steps of the longest episode, or 0 if the source does not tell."""
        with self._reading():
            episodes = self.dataset.storage.get_episode_metadata(range(len(self.dataset)))
            return max((int(each.get("total_steps", 0)) for each in episodes), default=0)

    def episodes(self, pack: Pack, actions: Actions, last_frames: bool) -> Iterator[Episode]:
        """Yield episodes whose frames can be read once. Their actions count from the start of
        `actions`, the space that they are to be played in."""
        with self._reading():
            for index in range(len(self.dataset)):
                if episode := self._episode(index, pack, actions, last_frames):
                    yield episode

    def _episode(self, index: int, pack: Pack, space: Actions, last_frames: bool) -> Episode | None:
        """Read and check one episode. Return None if it has no steps."""
        stored = self._load(index)
        subject = f"episode {index} of {self.path}"
        actions = np.asarray(stored["actions"]).ravel() - np.float64(space.start)
        rewards = np.asarray(stored["rewards"], np.float64).ravel()
        steps = len(actions)
        if not steps:
            return None
        lengths = {len(each) for each in (rewards, stored["terminations"], stored["truncations"])}
        seen = {len(pick(stored["observations"], keys)) for keys in leaves(self.observations)}
        if lengths != {steps} or seen != {steps + 1}:
            raise InputError(
                f"{subject} should have {steps} rewards and flags, and {steps + 1} observations"
            )
        if not np.isin(actions, np.arange(int(space.n))).all():
            raise InputError(f"{subject} has an action outside {space}")
        if not np.isfinite(rewards).all():
            raise InputError(f"{subject} has a reward that is not finite")
        notes = self._notes(index)
        if not all(0 <= step < steps for step in notes.lives_lost or ()):
            raise InputError(f"{subject} loses a life at a step that it does not have")
        terminated = bool(stored["terminations"][-1])
        if terminated or stored["truncations"][-1]:
            self._marks_ends = True
        elif self._marks_ends:  # some sources mark no end at all, and then this says nothing
            notes.unfinished = True
        frame_count = steps + 1 if last_frames else steps
        frames = partial(self._frames, [stored["observations"]], frame_count, pack, subject)
        return Episode(actions.astype(np.int64), rewards, terminated, frames, **dict(notes))

    def _notes(self, index: int) -> Notes:
        if self.exported_header is None:
            return Notes()
        (metadata,) = self.dataset.storage.get_episode_metadata([index])
        return Notes.model_validate_json(metadata.get(OWN_KEY, "{}"))  # release 0.1.0 wrote none

    def _frames(
        self, held: list[Any], count: int, pack: Pack, subject: str
    ) -> Iterator[np.ndarray]:
        observations = held.pop()  # freed with this generator, before the next are decoded

        def row(t: int) -> Any:
            return map_leaves(self.observations, observations, lambda _, array: array[t])

        with self._reading():
            for start in range(0, count, _PIECE_ROWS):
                rows = [row(t) for t in range(start, min(start + _PIECE_ROWS, count))]
                try:
                    frames = pack(rows)
                except (InputError, ValueError) as error:
                    raise InputError(f"{subject}: {error}") from error
                yield frames

    def _load(self, index: int) -> Stored:
        """Read an episode, whose images may be arrays or JPEG.

        Only the data can tell which. Minari wrote arrays up to 0.5.2 and JPEG in 0.5.3, both with
        no `jpeg_encoding` key, and each version can add episodes to another's dataset.
        """
        found = leaves(self.observations).items()
        images = {keys: space.shape for keys, space in found if is_image_space(space)}
        if not images:
            return self._load_as(index, jpeg=False)
        with suppress(ValueError):  # Arrow's JPEG files do not fit the images' shape
            stored = self._load_as(index, jpeg=False)
            if all(pick(stored["observations"], keys).shape[1:] == images[keys] for keys in images):
                return stored
        self.has_jpeg = True
        return self._load_as(index, jpeg=True)

    def _load_as(self, index: int, jpeg: bool) -> Stored:
        kind = type(self.dataset.storage)
        storage = kind(self.path, self.observations, self.actions, jpeg_encoding=jpeg)
        (stored,) = storage.get_episodes([index])
        return dict(stored)


def _refuse_links(path: Path) -> None:
    """Refuse an HDF5 file that would copy other files of this machine into the dataset."""

    def leads_out(name: str, link: Any) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        item = file[name]
        is_elsewhere = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if is_elsewhere else None

    with h5py.File(path, "r") as file:
        if name := file.visititems_links(leads_out):
            raise InputError(f"{path} should itself hold {name}, and not link to it")
