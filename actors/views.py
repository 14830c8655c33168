"""From a Gymnasium observation space to named views: images, binary images and vectors."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from actors.config import MAX_IMAGE_SIDE, MIN_IMAGE_SIDE, EnvConfig
from replay.errors import InputError
from replay.spec import ObsSpec, View

MIN_RESIZED_SIDE = 24  # smaller grids do better as vectors
MAX_VECTOR = 65_536
MAX_VIEWS = 64
Space = spaces.Space[Any]
Keys = tuple[Any, ...]  # the way to one array of a nested observation


class ImageReader:
    """Turns (H, W), (H, W, C) or (C, H, W) to uint8 (C, size, size). A binary image keeps its own
    size, since resizing would blur or drop its thin lines."""

    def __init__(self, name: str, space: spaces.Box, config: EnvConfig) -> None:
        shape = space.shape
        self._channels_first = len(shape) == 3 and shape[0] < shape[2]
        channels = 1 if len(shape) == 2 else shape[0 if self._channels_first else 2]
        sides = shape[1:] if self._channels_first else shape[:2]
        self._low, self._high = float(space.low.min()), float(space.high.max())
        binary = (
            (self._low, self._high) == (0, 1)
            and not np.issubdtype(space.dtype, np.floating)
            and all(MIN_IMAGE_SIDE <= side <= MAX_IMAGE_SIDE for side in sides)
        )
        size = config.frame_shape
        self._to_gray = config.grayscale and channels == 3 and not binary
        # Interpolating is four times as fast as averaging, but may skip pixels.
        self._skips_pixels = any(old >= 2 * new for old, new in zip(sides, size, strict=True))
        shape = (1 if self._to_gray else channels, *(sides if binary else size))
        self.view = View(name, shape, binary)

    def __call__(self, obs: Any) -> np.ndarray:
        image = np.asarray(obs)
        if self.view.binary:
            planes = image if self._channels_first or image.ndim == 2 else _planes(image)
            return planes.astype(bool)
        import cv2

        if (self._low, self._high) != (0, 255):
            image = (image.astype(np.float32) - self._low) * (255 / (self._high - self._low))
        if image.dtype != np.uint8:
            image = image.round().clip(0, 255).astype(np.uint8)
        image = np.ascontiguousarray(image.transpose(1, 2, 0) if self._channels_first else image)
        if self._to_gray:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        method = cv2.INTER_AREA if self._skips_pixels else cv2.INTER_LINEAR
        return _planes(
            np.atleast_3d(cv2.resize(image, self.view.shape[:0:-1], interpolation=method))
        )


class VectorReader:
    """Flattens any other space to float32; discrete parts become one-hot."""

    def __init__(self, name: str, space: Space, config: EnvConfig) -> None:
        if not _is_numbers(space) or not 0 < spaces.flatdim(space) <= MAX_VECTOR:
            raise InputError(
                f"{config.env} observes {name!r} as {space}; only bounded images of two or three "
                f"dimensions, and vectors of up to {MAX_VECTOR:,} numbers, are supported"
            )
        self._space = space
        self.view = View(name, (spaces.flatdim(space),))

    def __call__(self, obs: Any) -> np.ndarray:
        vector = np.asarray(spaces.flatten(self._space, obs), np.float32)
        if not np.isfinite(vector).all():
            raise ValueError(f"its observation {self.view.name!r} is not finite")
        return vector


class Observer:
    """Reads the observations of one space into its views."""

    def __init__(self, space: Space, config: EnvConfig) -> None:
        self._readers: dict[Keys, ImageReader | VectorReader] = {}
        for keys, part in _parts(space):
            name = "/".join(map(str, keys)) or "obs"
            box = _as_image(part)
            self._readers[keys] = (
                VectorReader(name, part, config) if box is None else ImageReader(name, box, config)
            )
        views = tuple(reader.view for reader in self._readers.values())
        if len(views) > MAX_VIEWS or len({view.name for view in views}) < len(views):
            raise InputError(
                f"{config.env} should observe up to {MAX_VIEWS} distinctly named arrays"
            )
        has_images = any(view.is_image for view in views)
        self.spec = ObsSpec(views, config.frame_stack or (4 if has_images else 1))

    def read(self, obs: Any) -> list[np.ndarray]:
        """One array for each view."""
        return [reader(reduce(getitem, keys, obs)) for keys, reader in self._readers.items()]

    def pack(self, read: list[list[np.ndarray]]) -> np.ndarray:
        """The frames of several envs, from what `read` gave for each."""
        by_view = zip(self.spec.views, zip(*read, strict=True), strict=True)
        return self.spec.pack({view.name: np.stack(arrays) for view, arrays in by_view})


def _parts(space: Space, keys: Keys = ()) -> Iterator[tuple[Keys, Space]]:
    """Each image of a Dict or Tuple, and each branch that holds none."""
    parts = [part for key, each in _inner(space).items() for part in _parts(each, (*keys, key))]
    yield from parts if any(_as_image(part) for _, part in parts) else [(keys, space)]


def _inner(space: Space) -> dict[Any, Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, spaces.Dict) else {}


def _is_numbers(space: Space) -> bool:
    """False also for a picture that is no image to us, which would learn badly as a vector."""
    if inner := _inner(space):
        return all(map(_is_numbers, inner.values()))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return sum(side >= MIN_IMAGE_SIDE for side in space.shape) < 2
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def _as_image(space: Space) -> spaces.Box | None:
    if isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape, np.uint8)
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
        return None
    return space if sorted(space.shape)[-2] >= MIN_RESIZED_SIDE and space.is_bounded() else None


def _planes(image: np.ndarray) -> np.ndarray:
    return image.transpose(2, 0, 1)
