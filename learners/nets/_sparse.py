"""On a CPU, these convolutions compute only once what the images of a batch have in common.

Most of an Atari screen is backdrop. One reference image is convolved whole; of the others, only
the places whose window differs from it. Of those, windows that are alike, such as one sprite in
several places, are convolved once. The result is that of plain convolutions, whatever the
reference is.

A layer's output is a table with a row of channels for each distinct window. `places` (B, H, W)
gives the row for each place of each image.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from playfield.learners.nets.pixels import PATCH, patch_words

MIN_IMAGES = 8  # fewer do not pay for the reference
MAX_SHARE = 0.6  # of rows to a layer's places; beyond it a plain convolution is faster
_HASH_BITS = 17


class Patches(NamedTuple):
    """Patches are a batch of images, planned for sparse convolutions."""

    pixels: Tensor  # the first table: (rows, C * PATCH * PATCH) float32
    windows: list[Tensor]  # for each layer, (rows, kernel * kernel) rows of the table before it
    places: Tensor  # into the last table


def find_patches(
    images: np.ndarray, mean: np.ndarray, layers: Sequence[tuple[int, int]]
) -> Patches | None:
    """Plan as many of the `layers` (kernel, stride) as gain by it, or return None.

    `images` is uint8 (B, C, H, W), and `mean` (1, C, H, W) is to be subtracted. The first layer's
    kernel and stride count patches; no other's kernel may be 1.
    """
    count = len(images)
    if count < MIN_IMAGES:
        return None
    reference = _median_of_three(images)
    columns = images.shape[3] // PATCH
    word_differs = (images.view(np.int32) != reference.view(np.int32)).any(1)
    differs = word_differs.reshape(count, -1, PATCH, columns).any(2)  # (B, rows, columns)
    if differs.mean() > MAX_SHARE:
        return None
    pixels, places = _first_table(images, reference, mean, differs)

    windows = []
    for kernel, stride in layers:
        if kernel == 1:  # each patch is a window already
            windows.append(torch.arange(len(pixels))[:, None])
            continue
        inputs_per_image = differs[0].size
        within = _windows(*differs.shape[1:], kernel, stride)
        # An output differs from the reference's if any input in its window does.
        differs = differs.reshape(count, -1).take(within.transpose(2, 0, 1), 1).any(1)
        moved = np.flatnonzero(differs)
        within = within.reshape(-1, kernel**2)
        image, place = np.divmod(moved, len(within))
        moved_inputs = within.take(place, 0) + inputs_per_image * (1 + image[:, None])
        inputs = places.take(np.concatenate([within, moved_inputs]))
        rows, output_places = _table(inputs, differs, moved)
        if len(rows) > MAX_SHARE * differs.size:
            break
        windows.append(torch.from_numpy(rows))
        places = output_places
    if not windows:
        return None
    floats = pixels.view(np.int16).astype(np.float32)
    return Patches(torch.from_numpy(floats), windows, torch.from_numpy(places[1:]))


def _median_of_three(images: np.ndarray) -> np.ndarray:
    """Return the median (1, C, H, W) of the first, the middle and the last image."""
    a, b, c = images[[0, len(images) // 2, -1]]
    median: np.ndarray = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return median[None]


def _first_table(
    images: np.ndarray, reference: np.ndarray, mean: np.ndarray, differs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `_table` of the centred patches. Each int32 in it is two int16 pixels."""
    words = images.view(np.int32)
    order = patch_words(*images.shape[1:])
    moved = np.flatnonzero(differs)
    image, place = np.divmod(moved, len(order))
    own = words.take(order.take(place, 0) + words[0].size * image[:, None])
    backdrop = mean.astype(np.uint8).view(np.int32).take(order)
    shown = np.concatenate([reference.view(np.int32).take(order), own])
    behind = np.concatenate([backdrop, backdrop.take(place, 0)])
    centred = np.subtract(shown.view(np.uint8), behind.view(np.uint8), dtype=np.int16)
    return _table(centred.view(np.int32), differs, moved)


def convolve(
    patches: Patches,
    layers: Sequence[tuple[Tensor, Tensor]],
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """Apply the planned ones of the `layers` (weight, bias). Return (B, C, H, W), channels-last."""
    x = patches.pixels
    # In bf16 every new number of rows would compile a new kernel.
    with torch.autocast("cpu", enabled=False):
        for windows, (weight, bias) in zip(patches.windows, layers, strict=False):
            if windows.shape[1] > 1:
                x = x.index_select(0, windows.ravel()).view(len(windows), -1)
            x = activate(F.linear(x, weight.permute(0, 2, 3, 1).flatten(1).float(), bias.float()))
    x = x.index_select(0, patches.places.ravel()).to(weight.dtype)
    return x.view(*patches.places.shape, -1).permute(0, 3, 1, 2)


def _table(
    rows: np.ndarray, differs: np.ndarray, moved: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `rows`, and `places` (1 + B, H, W) into them, with the reference as the
    first image. `rows` are the reference's, and then those at `moved`, the flat positions of
    `differs`."""
    size = differs[0].size
    distinct, index = distinct_rows(rows)
    places = np.tile(index[:size], 1 + len(differs))
    places[size + moved] = index[size:]
    return distinct, places.reshape(-1, *differs.shape[1:])


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (distinct, index), where `distinct[index]` equals the integers `rows`.

    Unlike `np.unique` it sorts nothing. Rows are compared after hashing, so a collision only leaves
    some repeats in.
    """
    own = np.arange(len(rows))
    width = rows.shape[1]
    slots = (rows @ _multipliers(width)).view(np.uint64) >> (64 - _HASH_BITS)
    holder = np.empty(1 << _HASH_BITS, np.int32)
    holder[slots] = own
    twin = holder[slots]
    unlike = np.flatnonzero(rows != rows.take(twin, 0)) // width
    twin[unlike] = unlike
    kept = twin == own
    return rows.compress(kept, 0), (kept.cumsum() - 1).take(twin)


@cache
def _multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-(2**63), 2**63, count) | 1


@cache
def _windows(height: int, width: int, kernel: int, stride: int) -> np.ndarray:
    """Return the flat positions that each output reads, as (H', W', kernel * kernel)."""
    grid = np.arange(height * width).reshape(height, width)
    seen = np.lib.stride_tricks.sliding_window_view(grid, (kernel, kernel))[::stride, ::stride]
    return seen.reshape(*seen.shape[:2], -1)
