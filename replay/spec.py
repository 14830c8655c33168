"""What an observation is made of.

An env may show several named arrays at once. They are packed into one row of bytes, the frame, so
stacking, compression and the tables treat every env alike. Only a network takes a frame apart.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

LUMA = 0.299, 0.587, 0.114  # the shares of red, green and blue in grey
MAX_STACK = 32


@dataclass(frozen=True)
class View:
    """An image (C, H, W), or a float32 vector (D,). A pixel takes a byte, or else a bit in a
    `binary` image and a float32 in one of `floats`."""

    name: str
    shape: tuple[int, ...]
    binary: bool = False
    floats: bool = False

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_bytes(self) -> bool:
        """Whether this is an ordinary image, with a byte for each pixel."""
        return self.is_image and not (self.binary or self.floats)

    @property
    def nbytes(self) -> int:
        size = math.prod(self.shape)
        return -(-size // 8) if self.binary else size if self.is_bytes else 4 * size

    def check(self) -> None:
        """Raise ValueError unless an env could show this view."""
        if len(self.shape) not in (1, 3) or min(self.shape) < 1:
            raise ValueError(
                f"the shape of {self.name!r} is {list(self.shape)}, and should be positive sizes, "
                "[D] or [C, H, W]"
            )
        if self.binary + self.floats > self.is_image:
            raise ValueError(
                f"{self.name!r} may be `binary` or `floats` only as an image, not both"
            )

    def describe(self) -> str:
        """Return all that a network depends on, which leaves out the name."""
        return f"{self.shape}{' binary' * self.binary}{' float' * self.floats}"


@dataclass(frozen=True)
class ObsSpec:
    """The views of one frame. Agents see the latest `stack` frames."""

    views: tuple[View, ...]
    stack: int

    @cached_property
    def places(self) -> dict[View, slice]:
        """Where each view lies in a frame. Each starts on a word, as floats must."""
        places, start = {}, 0
        for view in self.views:
            places[view] = slice(start, start + view.nbytes)
            start += view.nbytes + -view.nbytes % 4
        return places

    @cached_property
    def frame_bytes(self) -> int:
        end: int = self.places[self.views[-1]].stop
        return end + -end % 4

    @property
    def has_images(self) -> bool:
        return any(view.is_image for view in self.views)

    def check(self) -> None:
        """Raise ValueError unless an env could show these views. A file may claim anything."""
        if not 0 < len({view.name for view in self.views}) == len(self.views):
            raise ValueError("there should be one or more views, with distinct names")
        if not 1 <= self.stack <= MAX_STACK:
            raise ValueError(f"the stack is {self.stack}, and should be from 1 to {MAX_STACK}")
        for view in self.views:
            view.check()

    def pack(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """From each view's (N, *shape) to frames (N, frame_bytes)."""
        count = len(arrays[self.views[0].name])
        frames = np.zeros((count, self.frame_bytes), np.uint8)
        for view, place in self.places.items():
            rows = arrays[view.name].reshape(count, -1)
            if view.binary:
                frames[:, place] = np.packbits(rows, axis=1)
            else:
                frames[:, place].view(np.uint8 if view.is_bytes else np.float32)[:] = rows
        return frames

    def unpack(self, frames: np.ndarray) -> dict[str, np.ndarray]:
        """From frames (..., frame_bytes) to each view's (..., *shape)."""
        arrays = {}
        for view, place in self.places.items():
            part = frames[..., place]
            if view.binary:
                part = np.unpackbits(part, axis=-1, count=math.prod(view.shape))
            elif not view.is_bytes:
                part = part.view(np.float32)
            arrays[view.name] = part.reshape(*frames.shape[:-1], *view.shape)
        return arrays
