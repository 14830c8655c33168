"""Exports to Minari, written through the `minari` library, and the way back from them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from pydantic import BaseModel, ConfigDict

from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import Header
from playfield.replay.datasets.episode import Episode
from playfield.replay.spec import ObsSpec, View

OWN_KEY = "playfield"  # in the metadata of an export and of its episodes


class Notes(BaseModel):
    """The notes hold what an `Episode` knows, and Minari has no column for."""

    model_config = ConfigDict(from_attributes=True, allow_inf_nan=False)

    score: float | None = None
    name: str | None = None
    family: str | None = None
    unfinished: bool = False
    lives_lost: list[int] | None = None


def write(path: Path, header: Header, episodes: Iterable[Episode]) -> None:
    """Write a dataset at `path`, which is named as Minari wants, NAME-vN."""
    obs = header.obs
    storage = MinariStorage.new(
        path / "data", space_of(obs), spaces.Discrete(header.num_actions), jpeg_encoding=False
    )
    storage.update_metadata(
        {
            "dataset_id": path.name,
            "minari_version": minari.__version__,
            "algorithm_name": header.source,
            OWN_KEY: header.model_dump_json(exclude={"recorded_by"}),
        }
    )
    notes: list[str] = []

    def buffer(episode: Episode) -> EpisodeBuffer:
        notes.append(Notes.model_validate(episode).model_dump_json(exclude_defaults=True))
        arrays = obs.unpack(np.concatenate(list(episode.all_frames())))
        by_key: Any = {_key(view): _channels_last(view, arrays[view.name]) for view in obs.views}
        steps = len(episode.actions)
        ends: Any = np.arange(steps) == steps - 1
        actions: Any = episode.actions.astype(np.int64)
        rewards: Any = episode.rewards
        return EpisodeBuffer(
            observations=by_key if len(obs.views) > 1 else by_key[_key(obs.views[0])],
            actions=actions,
            rewards=rewards,
            terminations=ends & episode.terminated,
            truncations=ends & (not episode.terminated),
        )

    storage.update_episodes(map(buffer, episodes))
    storage.update_episode_metadata({OWN_KEY: each} for each in notes)


def check_name(path: Path) -> None:
    """Refuse a folder whose name Minari would not take as a dataset's id."""
    if not re.fullmatch(r"[-\w]+-v\d+", path.name):
        raise InputError(f"{path}: Minari needs a name such as pong-v0")


def space_of(obs: ObsSpec) -> spaces.Space[Any]:
    """Return the observation space of an export."""
    boxes: dict[str, spaces.Space[Any]] = {_key(view): _box(view) for view in obs.views}
    if len(boxes) < len(obs.views):
        names = ", ".join(view.name for view in obs.views)
        raise InputError(f"Minari cannot tell the views {names} apart, since / becomes a dot")
    return spaces.Dict(boxes) if len(boxes) > 1 else boxes[_key(obs.views[0])]


def _key(view: View) -> str:
    return view.name.replace("/", ".")  # HDF5 would make a group of it


def _channels_last(view: View, array: np.ndarray) -> np.ndarray:
    """Turn images (N, C, H, W) into (N, H, W, C), or into (N, H, W) if C is 1."""
    if not view.is_image:
        return array
    return array[:, 0] if view.shape[0] == 1 else array.transpose(0, 2, 3, 1)


def _box(view: View) -> spaces.Box:
    shape = _channels_last(view, np.empty((0, *view.shape))).shape[1:]
    if view.is_image and not view.floats:
        return spaces.Box(0, 1 if view.binary else 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def pack_export(obs: ObsSpec, observations: list[Any]) -> np.ndarray:
    """Return the frames that `write` made these observations of."""
    arrays = {}
    for view in obs.views:
        if len(obs.views) > 1:
            array = np.stack([each[_key(view)] for each in observations])
        else:
            array = np.stack(observations)
        arrays[view.name] = array.transpose(0, 3, 1, 2) if array.ndim == 4 else array
    return obs.pack(arrays)
