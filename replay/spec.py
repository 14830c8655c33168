"""What an observation is made of.

An env may show several named arrays at once. They are packed into one row of bytes, the frame, so
stacking, compression and the tables treat every env alike. Only a network takes a frame apart.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from playfield.replay.common.errors import InputError

LUMA = 0.299, 0.587, 0.114  # the shares of red, green and blue in grey
ALE_LUMA = 0.2989, 0.587, 0.114  # the same as ALE rounds them, which its grey screens follow
MAX_STACK = 32
_WORD_BYTES = 4

Observation = np.ndarray | dict[str, np.ndarray]  # a dict by name if there are several views


@dataclass(frozen=True)
class View:
    """A view is one named array of a frame: an image (C, H, W), or a float32 vector (D,).

    A pixel takes a byte, or else a bit in a `binary` image and a float32 in one of `floats`.
    """

    name: str
    shape: tuple[int, ...]
    binary: bool = False
    floats: bool = False

    @property
    def is_image(self) -> bool:
        """Return whether this is an image of any kind, and not a vector."""
        return len(self.shape) == 3

    @property
    def is_bytes(self) -> bool:
        """Return whether this is an ordinary image, with a byte for each pixel."""
        return self.is_image and not (self.binary or self.floats)

    @property
    def dtype(self) -> type[np.uint8 | np.float32]:
        """Return the type of the view's numbers once they are unpacked."""
        return np.uint8 if self.is_bytes or self.binary else np.float32

    @property
    def nbytes(self) -> int:
        """Return the number of bytes that the view takes in a frame."""
        size = math.prod(self.shape)
        if self.binary:
            return (size + 7) // 8
        return size if self.is_bytes else 4 * size

    def check(self) -> None:
        """Raise ValueError unless an env could show this view."""
        if len(self.shape) not in (1, 3) or min(self.shape) < 1:
            raise ValueError(
                f"the shape of {self.name!r} is {list(self.shape)}, and should be positive sizes, "
                "[D] or [C, H, W]"
            )
        is_both = self.binary and self.floats
        is_marked_vector = (self.binary or self.floats) and not self.is_image
        if is_both or is_marked_vector:
            raise ValueError(
                f"{self.name!r} may be `binary` or `floats` only as an image, not both"
            )

    def describe(self) -> str:
        """Return all that a network depends on, which leaves out the name."""
        words = [str(self.shape)]
        if self.binary:
            words.append("binary")
        if self.floats:
            words.append("float")
        return " ".join(words)


@dataclass(frozen=True)
class ObsSpec:
    """The spec lists the views of one frame. Agents see the latest `stack` frames."""

    views: tuple[View, ...]
    stack: int

    @cached_property
    def places(self) -> dict[View, slice]:
        """Return where each view lies in a frame. Each starts on a word, as floats must."""
        places = {}
        start = 0
        for view in self.views:
            places[view] = slice(start, start + view.nbytes)
            start = _round_up_to_word(start + view.nbytes)
        return places

    @cached_property
    def frame_bytes(self) -> int:
        """Return the size of a frame, with its padding."""
        return _round_up_to_word(self.places[self.views[-1]].stop)

    @property
    def has_images(self) -> bool:
        """Return whether any view is an image."""
        return any(view.is_image for view in self.views)

    @property
    def observation_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return each view's shape as an agent sees it: (stack * C, H, W) or (stack * D,)."""
        return {view.name: (self.stack * view.shape[0], *view.shape[1:]) for view in self.views}

    def check(self) -> None:
        """Raise ValueError unless an env could show these views. A file may claim anything."""
        names = {view.name for view in self.views}
        if not names or len(names) != len(self.views):
            raise ValueError("there should be one or more views, with distinct names")
        if not 1 <= self.stack <= MAX_STACK:
            raise ValueError(f"the stack is {self.stack}, and should be from 1 to {MAX_STACK}")
        for view in self.views:
            view.check()

    def pack(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """Turn each view's array (N, *shape) into frames (N, frame_bytes)."""
        count = len(arrays[self.views[0].name])
        frames = np.zeros((count, self.frame_bytes), np.uint8)
        for view, place in self.places.items():
            rows = arrays[view.name].reshape(count, math.prod(view.shape))
            if view.binary:
                frames[:, place] = np.packbits(rows, axis=1)
            elif view.is_bytes:
                frames[:, place] = rows
            else:
                frames[:, place].view(np.float32)[:] = rows
        return frames

    def unpack(self, frames: np.ndarray) -> dict[str, np.ndarray]:
        """Turn frames (..., frame_bytes) into each view's array (..., *shape).

        A binary image comes as 0 and 1. The other arrays share their memory with `frames`.
        """
        arrays = {}
        for view, place in self.places.items():
            part = frames[..., place]
            if view.binary:
                part = np.unpackbits(part, axis=-1, count=math.prod(view.shape))
            elif not view.is_bytes:
                part = part.view(np.float32)
            arrays[view.name] = part.reshape(*frames.shape[:-1], *view.shape)
        return arrays

    def to_observation(self, stacked: np.ndarray) -> Observation:
        """Turn frames (..., stack, frame_bytes) into new arrays of `observation_shapes`.

        The stack lies along the channels, oldest first. Images are uint8, with 0 and 255 in a
        binary one; vectors and images of floats are float32. Several views make a dict by name.
        """
        return self.as_observation(self.to_arrays(stacked))

    def as_observation(self, arrays: dict[str, np.ndarray]) -> Observation:
        """Return the array of a single view alone, and those of several as they are."""
        return arrays if len(self.views) > 1 else arrays[self.views[0].name]

    def to_arrays(self, stacked: np.ndarray) -> dict[str, np.ndarray]:
        """Return what `to_observation` does, but by name even for a single view."""
        leading = stacked.shape[:-2]
        shapes = self.observation_shapes
        unpacked = self.unpack(stacked)
        arrays = {}
        for view in self.views:
            array = unpacked[view.name]
            if view.binary:
                array *= 255  # unpacking the bits has made a new array
            else:
                array = array.copy()
            arrays[view.name] = array.reshape(*leading, *shapes[view.name])
        return arrays

    def from_observation(self, obs: ArrayLike | Mapping[str, ArrayLike]) -> np.ndarray:
        """Turn what `to_observation` returns back into frames (..., stack, frame_bytes).

        Raise InputError if the keys, shapes or values are not those of an observation.
        """
        given = self._by_name(obs)
        shapes = self.observation_shapes
        arrays = {}
        leading_axes = {}
        for view in self.views:
            subject = f"the observation {view.name!r}" if len(given) > 1 else "the observation"
            array = _as_numbers(given[view.name], subject)
            shape = shapes[view.name]
            if array.shape[-len(shape) :] != shape:
                raise InputError(
                    f"{subject} has shape {array.shape}, and should have {shape} after any "
                    "batch axes"
                )
            leading_axes[view.name] = array.shape[: -len(shape)]
            arrays[view.name] = _as_stored(view, array, subject).reshape(-1, *view.shape)
        leading, *others = set(leading_axes.values())
        if others:
            raise InputError(f"the observation's arrays differ in their batch axes: {leading_axes}")
        return self.pack(arrays).reshape(*leading, self.stack, self.frame_bytes)

    def _by_name(self, obs: ArrayLike | Mapping[str, ArrayLike]) -> Mapping[str, ArrayLike]:
        names = [view.name for view in self.views]
        if isinstance(obs, Mapping):
            if set(obs) != set(names):
                raise InputError(f"the observation has keys {list(obs)}, and should have {names}")
            return obs
        if len(names) > 1:
            raise InputError(
                f"the observation is of type {type(obs).__name__}, and should be a dict with "
                f"keys {names}"
            )
        return {names[0]: obs}


def _round_up_to_word(size: int) -> int:
    return size + -size % _WORD_BYTES


def _as_numbers(values: ArrayLike, subject: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:  # as for a tensor on a GPU
        raise InputError(f"{subject} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "buif":
        raise InputError(f"{subject} is not an array of numbers: its dtype is {array.dtype}")
    return array


def _as_stored(view: View, array: np.ndarray, subject: str) -> np.ndarray:
    """Return the values as `pack` takes them, or raise InputError if it would change any."""
    if view.binary:
        stored = array != 0
        set_pixels = array[stored]
        fits = (set_pixels == 255).all() or (set_pixels == 1).all()
        allowed = "only 0 and 255, or only 0 and 1"
    elif view.is_bytes and array.dtype != np.uint8:
        with np.errstate(invalid="ignore"):
            stored = array.astype(np.uint8)
        fits = (stored == array).all()
        allowed = "whole numbers from 0 to 255; the network does its own scaling"
    else:
        return array
    if not fits:
        raise InputError(
            f"{subject} has values from {array.min():g} to {array.max():g}, and should have "
            f"{allowed}"
        )
    return np.asarray(stored)
