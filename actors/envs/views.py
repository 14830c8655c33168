"""A Gymnasium observation is read into named views: images, binary images and vectors."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from playfield.actors.config import MAX_IMAGE_SIDE, MIN_IMAGE_SIDE, EnvConfig
from playfield.actors.envs.interfaces import Rules
from playfield.replay.common.errors import InputError
from playfield.replay.spec import ALE_LUMA, ObsSpec, View

MIN_RESIZED_SIDE = 24  # smaller grids do better as vectors
MAX_VECTOR = 65_536
MAX_VIEWS = 64
_ROUNDING = 1e-5  # the share by which arithmetic may leave a pixel beyond its bound
_FAINT = 32  # the contrast of an image of bytes, below which shrinking could erase a dot
_MOST_CHANNELS = 4  # that OpenCV averages at once
_TO_ALE_GRAY = np.array([ALE_LUMA])
Space = spaces.Space[Any]
Keys = tuple[Any, ...]  # the way to one array of a nested observation


class ImageReader:
    """This reader turns (H, W), (H, W, C), (C, H, W) or a stack of those to (C, size, size).

    Pixels stay floats unless bytes can hold every value of the space. A binary image keeps its own
    size, since resizing would blur or drop its thin lines.
    """

    def __init__(self, name: str, space: spaces.Box, config: EnvConfig, rules: Rules) -> None:
        self._space = space
        self._owner = config.env
        self._is_atari = rules.is_atari
        self._low = float(space.low.min())
        self._high = float(space.high.max())
        self._is_integer = not np.issubdtype(space.dtype, np.floating)
        self._takes_any_byte = bool((space.low <= 0).all() and (space.high >= 255).all())
        self._channels_first, channels, sides = _layout(space.shape[-3:])

        binary = (
            (self._low, self._high) == (0, 1)
            and self._is_integer
            and all(MIN_IMAGE_SIDE <= side <= MAX_IMAGE_SIDE for side in sides)
        )
        fits_bytes = self._is_integer and self._high - self._low <= 255
        self.is_rounded = config.image_bytes and not fits_bytes and space.is_bounded()

        self.may_be_rgb = channels == 3 and not binary
        # On an emulator's screen, three channels in front are more likely a stack of grey frames.
        gray_by_default = rules.grayscale and not self._channels_first
        wants_gray = gray_by_default if config.grayscale is None else config.grayscale
        self.turns_gray = self.may_be_rgb and wants_gray

        planes = math.prod(space.shape[:-3]) * (1 if self.turns_gray else channels)
        shape = (planes, *(sides if binary else config.frame_shape))
        self.view = View(name, shape, binary, floats=not (fits_bytes or self.is_rounded))

        shrinkage = max(old / new for old, new in zip(sides, config.frame_shape, strict=True))
        # Interpolating is four times as fast as averaging, but may skip pixels. ALE averages.
        self._averages = rules.is_atari or shrinkage >= 2
        is_emulated = rules.grayscale  # whose frames follow a protocol to the last bit
        self._keeps_faint_dots = shrinkage > 1 and fits_bytes and not is_emulated

    def __call__(self, obs: Any) -> np.ndarray:
        """Return the view's array, and refuse an image that is outside its space."""
        image = np.asarray(obs)
        self._check(image)
        if self.view.floats:
            image = image.astype(np.float32)
        elif not self.view.binary:
            image = self._to_bytes(image)
        if image.ndim == 4:
            return np.concatenate([self._planes(each) for each in image])
        return self._planes(image)

    def _check(self, image: np.ndarray) -> None:
        space = self._space
        subject = f"the image {self.view.name!r} of {self._owner}"
        if image.shape != space.shape:
            raise InputError(f"{subject} has shape {image.shape}, but its space has {space.shape}")
        if image.dtype == np.uint8 and self._takes_any_byte:
            return
        values = image.astype(np.float32)
        slack = _ROUNDING * np.abs(values)
        with np.errstate(invalid="ignore"):  # infinite values, which are refused
            inside = (values + slack >= space.low) & (values - slack <= space.high)
        may_have_fractions = self._is_integer and image.dtype.kind == "f"
        has_fractions = may_have_fractions and (image != image.round()).any()
        if has_fractions or not inside.all():
            kind = "whole numbers" if self._is_integer else "finite values"
            raise InputError(
                f"{subject} has values from {values.min():g} to {values.max():g}, but its space "
                f"allows only {kind} from {self._low:g} to {self._high:g}"
            )

    def _to_bytes(self, image: np.ndarray) -> np.ndarray:
        if (self._low, self._high) != (0, 255):
            image = (image.astype(np.float32) - self._low) * (255 / (self._high - self._low or 1))
        if image.dtype == np.uint8:
            return image
        return image.round().clip(0, 255).astype(np.uint8)

    def _planes(self, image: np.ndarray) -> np.ndarray:
        """Turn one image of the space into the view's (C, H, W)."""
        image = image.transpose(1, 2, 0) if self._channels_first else np.atleast_3d(image)
        if self.view.binary:
            return image.transpose(2, 0, 1).astype(bool)
        import cv2

        image = np.ascontiguousarray(image)
        if self.turns_gray:
            gray = atari_gray(image) if self._is_atari else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
            image = gray[..., None]
        method = cv2.INTER_AREA if self._averages else cv2.INTER_LINEAR
        _, height, width = self.view.shape
        size = (width, height)
        is_faint = self._keeps_faint_dots and int(image.max()) - int(image.min()) < _FAINT
        if is_faint:
            image = image.astype(np.float32)
        parts = [
            cv2.resize(image[..., start : start + _MOST_CHANNELS], size, interpolation=method)
            for start in range(0, image.shape[2], _MOST_CHANNELS)
        ]
        planes = np.dstack(parts).transpose(2, 0, 1)
        return _round_away(planes) if is_faint else planes


def _layout(shape: tuple[int, ...]) -> tuple[bool, int, tuple[int, ...]]:
    """Return whether an image has its channels first, how many it has, and its two sides."""
    if len(shape) == 2:
        return False, 1, shape
    if shape[0] < shape[2]:
        return True, shape[0], shape[1:]
    return False, shape[2], shape[:2]


def _round_away(pixels: np.ndarray) -> np.ndarray:
    """Round each to the farther whole number. A faint dot that was averaged with the plain
    background around it would otherwise be rounded to that background."""
    nearest = pixels.round()
    offset = pixels - nearest
    step = np.where(np.abs(offset) > 1e-3, np.sign(offset), 0)
    return np.asarray((nearest + step).clip(0, 255), np.uint8)


def atari_gray(screen: np.ndarray) -> np.ndarray:
    """Turn RGB (H, W, 3) into the grey (H, W) that ALE gives for the same colours."""
    import cv2

    exact = cv2.transform(screen.astype(np.float32), _TO_ALE_GRAY)
    return cv2.convertScaleAbs(exact) if screen.dtype == np.uint8 else exact


class VectorReader:
    """This reader flattens any other space to float32; discrete parts become one-hot."""

    def __init__(self, name: str, space: Space, config: EnvConfig) -> None:
        if not _is_numbers(space) or not 0 < spaces.flatdim(space) <= MAX_VECTOR:
            raise InputError(
                f"{config.env} observes {name!r} as {space}; only images of two to four "
                f"dimensions, and vectors of up to {MAX_VECTOR:,} numbers, are supported"
            )
        self._space = space
        self._owner = config.env
        self.view = View(name, (spaces.flatdim(space),))

    def __call__(self, obs: Any) -> np.ndarray:
        """Return the view's array, and raise ValueError if it is not finite."""
        vector = np.asarray(spaces.flatten(self._space, obs), np.float32)
        if vector.size != self.view.shape[0]:
            raise InputError(
                f"the vector {self.view.name!r} of {self._owner} has {vector.size} numbers, but "
                f"its space has {self.view.shape[0]}"
            )
        if not np.isfinite(vector).all():
            raise ValueError(f"its observation {self.view.name!r} is not finite")
        return vector


class Observer:
    """An observer reads the observations of one space into its views.

    Its `settings` are those about images that it has a use for, as they are in force.
    """

    def __init__(self, space: Space, config: EnvConfig, rules: Rules) -> None:
        self._readers: dict[Keys, ImageReader | VectorReader] = {}
        for keys, part in _parts(space):
            name = "/".join(map(str, keys))
            box = _as_image(part)
            if box is None:
                self._readers[keys] = VectorReader(name or "obs", part, config)
            else:
                default_name = "screen" if rules.is_atari else "obs"
                self._readers[keys] = ImageReader(name or default_name, box, config, rules)
        views = tuple(reader.view for reader in self._readers.values())
        if len(views) > MAX_VIEWS or len({view.name for view in views}) < len(views):
            raise InputError(
                f"{config.env} should observe up to {MAX_VIEWS} distinctly named arrays"
            )
        images = [each for each in self._readers.values() if isinstance(each, ImageReader)]
        self.spec = ObsSpec(views, config.frame_stack or (4 if images else 1))
        self.settings = {"image_bytes": any(each.is_rounded for each in images)}
        if any(each.may_be_rgb for each in images):
            self.settings["grayscale"] = any(each.turns_gray for each in images)

    def read(self, obs: Any) -> list[np.ndarray]:
        """Return one array for each view."""
        return [reader(reduce(getitem, keys, obs)) for keys, reader in self._readers.items()]

    def pack(self, read: list[list[np.ndarray]]) -> np.ndarray:
        """Return the frames of several envs, from what `read` gave for each."""
        by_view = zip(self.spec.views, zip(*read, strict=True), strict=True)
        return self.spec.pack({view.name: np.stack(arrays) for view, arrays in by_view})


def _parts(space: Space, keys: Keys = ()) -> Iterator[tuple[Keys, Space]]:
    """Yield each image of a Dict or Tuple, and each branch that holds none."""
    parts: list[tuple[Keys, Space]] = []
    for key, inner in _inner(space).items():
        parts += _parts(inner, (*keys, key))
    if any(_as_image(part) is not None for _, part in parts):
        yield from parts
    else:
        yield keys, space


def _inner(space: Space) -> dict[Any, Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, spaces.Dict) else {}


def _is_numbers(space: Space) -> bool:
    """Return whether the space suits a vector. A picture does not, since it would learn badly."""
    if inner := _inner(space):
        return all(map(_is_numbers, inner.values()))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return sum(side >= MIN_IMAGE_SIDE for side in space.shape) < 2
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def _as_image(space: Space) -> spaces.Box | None:
    """Return the space as a Box if it holds an image, and otherwise None."""
    if isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape, np.uint8)
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4):
        return None
    # A small array is an image only if it looks like one in every other way.
    ordinary = space.is_bounded() and len(space.shape) < 4
    least = MIN_RESIZED_SIDE if ordinary else MIN_IMAGE_SIDE
    shorter_side = sorted(space.shape[-3:])[-2]
    return space if shorter_side >= least else None
