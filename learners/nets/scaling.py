"""These gains bring faint inputs to about the size of ordinary ones, whatever their bounds are.

Each is taken from the first batch. `frames` are (N, ...), and the learners agree on the result.
"""

import torch
from torch import Tensor

from playfield.learners.core.data_parallel import DataParallel

FAINT_BYTES = 32  # the contrast of a whole batch of images, below which it is amplified
FAINT_NUMBER = 0.02  # the range of one number after `squash`, below which it is amplified


def squash(x: Tensor) -> Tensor:
    """Return sign(x) log(1 + |x|). Small numbers pass nearly as they are, and none is huge."""
    sign = torch.ones_like(x).copysign_(x.detach())  # with abs(), the gradient at 0 would be 0
    return (sign * x).log1p() * sign


def byte_gain(frames: Tensor, parallel: DataParallel) -> Tensor:
    """Return one gain for all pixels. It is a power of two, which is exact in bf16."""
    low, high = _extremes(frames.flatten().float(), parallel, centered=True)
    faint = (low < high) & (high - low < FAINT_BYTES)
    return torch.where(faint, (255 / (high - low)).log2().floor().exp2(), 1)


def float_gain(frames: Tensor, parallel: DataParallel, centered: bool) -> Tensor:
    """Return a gain for each channel of (N, C, H, W), under which a pixel that changes typically
    spans 4. The geometric mean is not swayed by a few pixels that change by far more."""
    low, high = _extremes(frames, parallel, centered)
    changes = high > low
    logs = torch.where(changes, high - low, 1).log().sum((1, 2))
    return 4 / (logs / changes.sum((1, 2)).clamp(min=1)).exp()


def vector_scaling(frames: Tensor, parallel: DataParallel, centered: bool) -> tuple[Tensor, Tensor]:
    """Return an offset and a gain for each number of (N, D). Only faint numbers are changed."""
    low, high = _extremes(frames, parallel, centered)
    faint = (low < high) & (squash(high) - squash(low) < FAINT_NUMBER)
    offset = torch.where(faint & centered, (low + high) / 2, 0)
    return offset, torch.where(faint, 2 / (high - low).clamp(min=1e-30), 1)


def mean_frame(obs: Tensor, parallel: DataParallel) -> Tensor:
    """Return the mean of (B, stack, ...) over its first two axes, and over all learners."""
    count = obs.new_full((), obs.shape[0] * obs.shape[1])
    return parallel.mean(obs.sum(dim=(0, 1))) / parallel.share_of(count)


def _extremes(frames: Tensor, parallel: DataParallel, centered: bool) -> tuple[Tensor, Tensor]:
    """Return the lowest and the highest of N frames. One that is not centred is measured from 0."""
    low = parallel.least(frames.amin(0))
    high = parallel.most(frames.amax(0))
    return (low, high) if centered else (low.clamp(max=0), high.clamp(min=0))
