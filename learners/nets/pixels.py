"""These functions lay a frame's bytes out as convolutions read them."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from playfield.kernels.capture import is_recording
from playfield.replay.spec import ObsSpec, View

PATCH = 4  # the usual first stride; four pixels also move as one int32


def pixels_of(view: View, packed: Tensor) -> Tensor:
    """Turn a view's bytes (B, stack, nbytes) into (B, stack, C, H, W). Set bits become 255."""
    if view.floats:
        packed = packed.contiguous().view(torch.float32)
    elif view.binary:
        packed = _bytes_of_bits(packed.device).take(packed.long()).view(torch.uint8)
    return packed[..., : math.prod(view.shape)].view(*packed.shape[:2], *view.shape)


def unpack(spec: ObsSpec, obs: Tensor | Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Turn `obs` (B, stack, bytes) into floats by view: images (B, stack * C, H, W) in the env's
    own range, and vectors (B, stack * D). Views, which `agent.module` passes, stay as they are."""
    if not isinstance(obs, Tensor):
        return obs
    views = {}
    for view, place in spec.places.items():
        packed = obs[..., place]
        values = (
            pixels_of(view, packed) if view.is_image else packed.contiguous().view(torch.float32)
        )
        views[view.name] = values.flatten(1, 2).float()
    return views


@cache
def _bytes_of_bits(device: torch.device) -> Tensor:
    """Return for each value of a byte its eight pixels, as one int64."""
    pixels = 255 * np.unpackbits(np.arange(256, dtype=np.uint8))
    return torch.from_numpy(pixels.view(np.int64)).to(device)


def fold(images: Tensor) -> Tensor:
    """Return `pixel_unshuffle(images, 4)` for uint8 (B, C, H, W), laid out channels-last."""
    batch, channels, height, width = images.shape
    rows, columns = height // PATCH, width // PATCH
    words = images.contiguous().view(torch.int32)
    if images.is_cpu and not is_recording():  # NumPy gathers three times as fast as torch permutes
        order = patch_words(channels, height, width).ravel()
        words = torch.from_numpy(words.numpy().reshape(batch, -1).take(order, 1, mode="wrap"))
    else:
        words = words.view(batch, channels, rows, PATCH, columns).permute(0, 2, 4, 1, 3)
    return words.contiguous().view(torch.uint8).view(batch, rows, columns, -1).permute(0, 3, 1, 2)


@cache
def patch_words(channels: int, height: int, width: int) -> np.ndarray:
    """Return the flat positions of each patch's words in an image, as (patches, C * PATCH)."""
    rows, columns = height // PATCH, width // PATCH
    words = np.arange(channels * height * columns).reshape(channels, rows, PATCH, columns)
    return words.transpose(1, 3, 0, 2).reshape(rows * columns, -1)
