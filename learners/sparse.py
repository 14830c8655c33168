"""Convolutions on a CPU that compute only once what the images of a batch have in common.

Most of an Atari screen is backdrop. One reference image is convolved whole; of the others, only
the places whose window differs from it. The result is that of plain convolutions, whatever the
reference is.

A layer's output is a table with a row of channels for each place: first all of the reference's,
then those that differ. `places` (B, H, W) gives the row for each place of each image.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

PATCH = 4  # the usual first stride; four pixels also move as one int32
MIN_IMAGES = 8  # fewer do not pay for the reference
MAX_SHARE = 0.6  # of a layer's places that differ; beyond it a plain convolution is faster


class Patches(NamedTuple):
    pixels: Tensor  # the first table: (rows, C * PATCH * PATCH) float32
    windows: list[Tensor]  # for each layer, (rows, kernel * kernel) rows of the table before it
    places: Tensor  # into the last table


def find_patches(
    images: np.ndarray, mean: np.ndarray, layers: Sequence[tuple[int, int]]
) -> Patches | None:
    """Plan as many of the `layers` (kernel, stride) as gain by it, or return None.

    `images` is uint8 (B, C, H, W), and `mean` (1, C, H, W) is to be subtracted. The first layer's
    kernel and stride count patches.
    """
    if len(images) < MIN_IMAGES:
        return None
    a, b, c = images[[0, len(images) // 2, -1]]
    reference = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))[None]  # the median
    count, columns = len(images), images.shape[3] // PATCH
    words = images.view(np.int32)
    differs = (words != reference.view(np.int32)).any(1).reshape(count, -1, PATCH, columns).any(2)
    places, moved = _number(differs)

    windows = []
    for kernel, stride in layers:
        within = _windows(*differs.shape[1:], kernel, stride)
        inner = differs.reshape(count, -1).take(within.transpose(2, 0, 1), 1).any(1)
        if inner.mean() > MAX_SHARE:
            break
        before, size, within = places.ravel(), differs[0].size, within.reshape(-1, kernel**2)
        places, changed = _number(differs := inner)
        image, place = np.divmod(changed, len(within))
        rows = before.take(within[place] + size * image[:, None])
        windows.append(torch.from_numpy(np.concatenate([within, rows])))
    if not windows:
        return None

    order = patch_words(*images.shape[1:])
    image, place = np.divmod(moved, len(order))
    own = words.take(order[place] + words[0].size * image[:, None])
    table = np.concatenate([reference.view(np.int32).take(order), own])
    pixels = table.view(np.uint8).astype(np.float32)
    backdrop = mean.astype(np.uint8).view(np.int32).take(order).view(np.uint8)
    pixels -= backdrop[np.concatenate([np.arange(len(order)), place])]
    return Patches(torch.from_numpy(pixels), windows, torch.from_numpy(places))


def convolve(
    patches: Patches,
    layers: Sequence[tuple[Tensor, Tensor]],
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """The planned ones of the `layers` (weight, bias). Returns (B, C, H, W), channels-last."""
    x = patches.pixels
    # In bf16 every new number of rows would compile a new kernel.
    with torch.autocast("cpu", enabled=False):
        for windows, (weight, bias) in zip(patches.windows, layers, strict=False):
            if windows.shape[1] > 1:
                x = x.index_select(0, windows.ravel()).view(len(windows), -1)
            x = activate(F.linear(x, weight.permute(0, 2, 3, 1).flatten(1).float(), bias.float()))
    x = x.index_select(0, patches.places.ravel()).to(weight.dtype)
    return x.view(*patches.places.shape, -1).permute(0, 3, 1, 2)


def _number(differs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`places` for a table, and the flat positions of its rows after the reference's."""
    size, changed = differs[0].size, np.flatnonzero(differs)
    places = np.tile(np.arange(size), len(differs))
    places[changed] = np.arange(size, size + len(changed))
    return places.reshape(differs.shape), changed


@cache
def _windows(height: int, width: int, kernel: int, stride: int) -> np.ndarray:
    """(H', W', kernel * kernel): the flat positions that each output reads."""
    grid = np.arange(height * width).reshape(height, width)
    seen = np.lib.stride_tricks.sliding_window_view(grid, (kernel, kernel))[::stride, ::stride]
    return seen.reshape(*seen.shape[:2], -1)


@cache
def patch_words(channels: int, height: int, width: int) -> np.ndarray:
    """(patches, C * PATCH): the flat positions of each patch's words in an image."""
    rows, columns = height // PATCH, width // PATCH
    words = np.arange(channels * height * columns).reshape(channels, rows, PATCH, columns)
    return words.transpose(1, 3, 0, 2).reshape(rows * columns, -1)
