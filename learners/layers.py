"""Network parts that algorithms share."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from replay.frames import ObsSpec

# (channels, kernel, stride) of each convolution
TOWERS = {
    "small": ((16, 4, 4), (32, 3, 2), (64, 4, 2)),
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
}
VECTOR_FEATURES = 128
_PATCH = 4  # the first stride of every tower; four pixels also move as one int32


class ImageTower(nn.Module):
    """Convolutions with ReLU over a stack of uint8 frames.

    `prepare` folds each 4x4 patch into channels, which turns the first convolution into one of
    stride 1 with the same result. That reaches channels-last by moving whole words, where the
    usual transposition moves single bytes and costs as much as a forward pass on a CPU.
    """

    mean: Tensor

    def __init__(self, spec: ObsSpec, layout: Sequence[tuple[int, int, int]], center: bool) -> None:
        super().__init__()
        channels, side = spec.stack * spec.shape[0], spec.shape[1]
        self._center = center
        self._scale = (4 if center else 1) / 255  # centred pixels are mostly near zero
        self.register_buffer("mean", torch.zeros(1, channels, side, side))
        self.convs = nn.ModuleList()
        for width, kernel, stride in layout:
            self.convs.append(nn.Conv2d(channels, width, kernel, stride))
            channels, side = width, (side - kernel) // stride + 1
        self.convs.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.features = channels * side * side

    def calibrate(self, obs: Tensor) -> None:
        """Take the mean of these frames as the background. Whole numbers are exact in bf16."""
        if self._center:
            frame = obs.float().mean(dim=(0, 1)).round()
            self.mean.copy_(frame.repeat(obs.shape[1], 1, 1))

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> Tensor:
        """From (B, stack, C, H, W) uint8 to the input of `forward`."""
        patches = _fold(obs.flatten(1, 2)).to(dtype)
        return patches.sub_(_fold(self.mean.to(torch.uint8)).to(dtype)) if self._center else patches

    def forward(self, patches: Tensor) -> Tensor:
        first, *others = self.convs
        assert isinstance(first, nn.Conv2d)
        # The scale goes on the small weight and not on the large input.
        weight = F.pixel_unshuffle(first.weight * self._scale, _PATCH)
        x = F.conv2d(patches, weight, first.bias).relu_()
        for conv in others:
            x = conv(x).relu_()
        return x.permute(0, 2, 3, 1).flatten(1)  # free in channels-last


def _fold(images: Tensor) -> Tensor:
    """`pixel_unshuffle(images, 4)` for uint8 (B, C, H, W), laid out channels-last."""
    batch, channels, side, _ = images.shape
    cells = side // _PATCH
    words = images.contiguous().view(torch.int32)
    if images.is_cpu:  # NumPy gathers three times as fast as torch permutes
        order = _fold_order(channels, cells)
        words = torch.from_numpy(words.numpy().reshape(batch, -1).take(order, 1, mode="wrap"))
    else:
        words = words.view(batch, channels, cells, _PATCH, cells).permute(0, 2, 4, 1, 3)
    return words.contiguous().view(torch.uint8).view(batch, cells, cells, -1).permute(0, 3, 1, 2)


@cache
def _fold_order(channels: int, cells: int) -> np.ndarray:
    words = np.arange(channels * cells * _PATCH * cells).reshape(channels, cells, _PATCH, cells)
    return words.transpose(1, 3, 0, 2).ravel()


class VectorTower(nn.Module):
    """One layer with ReLU over a stack of vectors."""

    def __init__(self, spec: ObsSpec) -> None:
        super().__init__()
        self.features = VECTOR_FEATURES
        self.linear = nn.Linear(spec.stack * spec.shape[0], self.features)

    def calibrate(self, obs: Tensor) -> None:
        """Vectors are used as the env gives them."""

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> Tensor:
        return obs.flatten(1).to(dtype)

    def forward(self, vectors: Tensor) -> Tensor:
        return F.relu(self.linear(vectors))


class NoisyLinear(nn.Linear):
    """A linear layer with learned, factorised Gaussian noise (Fortunato et al. 2018).

    Each row of the batch gets its own noise, so envs explore independently. The noisy weight is
    never formed: (W + S * outer(e_out, e_in)) x = W x + e_out * (S (e_in * x)).
    With `sigma` 0, or no generator, it is an ordinary linear layer.
    """

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self._noisy = sigma > 0
        if self._noisy:
            scale = sigma / math.sqrt(inputs)
            self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), scale))
            self.bias_sigma = nn.Parameter(torch.full((outputs,), scale))

    def forward(self, x: Tensor, noise: torch.Generator | None = None) -> Tensor:
        y: Tensor = super().forward(x)
        if not self._noisy or noise is None:
            return y
        sizes = [self.in_features, self.out_features]
        draw = torch.randn(len(x), sum(sizes), generator=noise, device=x.device)
        e_in, e_out = draw.abs().sqrt_().copysign_(draw).to(y.dtype).split_with_sizes(sizes, 1)
        return y + e_out * F.linear(x * e_in, self.weight_sigma, self.bias_sigma)
