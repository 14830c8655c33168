"""From stacked frames to features: a tower for each image, with the vectors joined after."""

import math
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from learners.config import NetworkConfig
from learners.pixels import PATCH, fold, pixels_of
from learners.sparse import Patches, convolve, find_patches
from learners.team import Team
from replay.spec import ObsSpec, View


class Layout(NamedTuple):
    convs: tuple[tuple[int, int, int], ...]  # (channels, kernel, stride)
    leaky: bool = False
    padded: bool = False  # where a stride would leave the far edges unseen
    blocks: tuple[int, ...] = ()  # the channels of residual blocks that follow, each at stride 2
    kaiming: bool = False  # first weights under which a small sprite does not fade


TOWERS = {
    "tiny": Layout(((16, 4, 4), (32, 3, 2), (32, 3, 2)), padded=True, kaiming=True),
    "small": Layout(((16, 4, 4), (32, 3, 2), (64, 4, 2)), padded=True),
    "nature": Layout(((32, 8, 4), (64, 4, 2), (64, 3, 1))),
    "hexagon": Layout(((32, 7, 3), (64, 5, 2), (64, 3, 1)), leaky=True),
    "residual": Layout(((64, 7, 2), (64, 3, 2)), blocks=(128, 128, 256, 256)),
}
VECTOR_FEATURES = 128

Inputs = list[Tensor | Patches]  # one for each view


class Encoder(nn.Module):
    """`prepare` is apart from `forward` so that several passes can share its work."""

    def __init__(self, spec: ObsSpec, config: NetworkConfig) -> None:
        super().__init__()
        self._images = [(view, place) for view, place in spec.places.items() if view.is_image]
        self._vectors = [place for view, place in spec.places.items() if not view.is_image]
        towers = [
            ImageTower(view, spec.stack, TOWERS[config.tower], config.center_inputs)
            for view, _ in self._images
        ]
        self._towers, self.towers = towers, nn.ModuleList(towers)
        self.features = sum(tower.features for tower in towers)
        if numbers := sum(view.shape[0] for view in spec.views if not view.is_image):
            self.vectors = VectorTower(numbers, spec.stack, config.center_inputs)
            self.features += VECTOR_FEATURES
        self.shared = nn.Sequential()
        if units := config.hidden_units:
            norm = nn.LayerNorm(units) if config.layer_norm else nn.Identity()
            self.shared.extend([nn.Linear(self.features, units), norm, nn.ReLU()])
            self.features = units

    def calibrate(self, obs: Tensor, team: Team) -> None:
        """Learn what to subtract from these first observations."""
        if self._vectors:
            self.vectors.calibrate(self._numbers(obs), team)
        for tower, (view, place) in zip(self._towers, self._images, strict=True):
            tower.calibrate(pixels_of(view, obs[..., place]), team)

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> Inputs:
        """From (B, stack, frame_bytes) uint8 to the input of `forward`."""
        inputs = [
            tower.prepare(pixels_of(view, obs[..., place]), dtype)
            for tower, (view, place) in zip(self._towers, self._images, strict=True)
        ]
        if self._vectors:
            inputs.append(self.vectors.prepare(self._numbers(obs), dtype))
        return inputs

    def _numbers(self, obs: Tensor) -> Tensor:
        return torch.cat([obs[..., place] for place in self._vectors], 2).view(torch.float32)

    def forward(self, inputs: Inputs) -> Tensor:
        parts = [tower(x) for tower, x in zip(self._towers, inputs, strict=False)]
        if self._vectors:
            parts.append(self.vectors(inputs[-1]))
        features: Tensor = self.shared(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
        return features


class VectorTower(nn.Module):
    """One layer over a stack of vectors, taken as sign(x) log(1 + |x|): small numbers pass nearly
    as they are, and a health of 100 cannot swamp the images."""

    mean: Tensor

    def __init__(self, numbers: int, stack: int, center: bool) -> None:
        super().__init__()
        self._center = center
        self.register_buffer("mean", torch.zeros(numbers))
        self.linear = nn.Linear(stack * numbers, VECTOR_FEATURES)

    def calibrate(self, obs: Tensor, team: Team) -> None:
        if self._center:  # rounded so that a network held in bf16 subtracts the same
            self.mean.copy_(_mean_frame(_squash(obs), team).bfloat16())

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> Tensor:
        """From (B, stack, numbers) float32 to the input of `forward`."""
        return (_squash(obs) - self.mean).flatten(1).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu_(self.linear(x))


class ImageTower(nn.Module):
    """Convolutions over a stack of uint8 images.

    Where the first stride is 4, `prepare` folds each 4x4 patch into channels, which turns the first
    convolution into one of stride 1 with the same result. That reaches channels-last by moving
    whole words, where the usual transposition moves single bytes and costs as much as a forward
    pass on a CPU. There, the first layers also skip what the images share (see sparse.py).
    """

    mean: Tensor

    def __init__(self, view: View, stack: int, layout: Layout, center: bool) -> None:
        super().__init__()
        channels, sides = stack * view.shape[0], view.shape[1:]
        _, kernel, stride = layout.convs[0]
        self._folds = stride == PATCH and not any(size % PATCH for size in (kernel, *sides))
        self._activate = F.leaky_relu_ if layout.leaky else F.relu_
        self._center = center
        self._scale = (4 if center else 1) / 255  # centred pixels are mostly near zero
        self.register_buffer("mean", torch.zeros(1, channels, *sides))
        self.convs = nn.ModuleList()
        self._sparse = [(kernel // PATCH, 1)]  # the (kernel, stride) of layers that may be
        for width, kernel, stride in layout.convs:
            uneven = any((side - kernel) % stride for side in sides)
            pad = int(layout.padded and uneven and len(self.convs) > 0)
            if len(self._sparse) == len(self.convs) and kernel > 1 and not pad:
                self._sparse.append((kernel, stride))
            self.convs.append(conv := nn.Conv2d(channels, width, kernel, stride, pad))
            if layout.kaiming:
                nn.init.kaiming_normal_(conv.weight)
                nn.init.zeros_(conv.get_parameter("bias"))
            channels, sides = (
                width,
                tuple((side + 2 * pad - kernel) // stride + 1 for side in sides),
            )
        self.blocks = nn.ModuleList()
        for width in layout.blocks:
            self.blocks.append(Residual(channels, width))
            channels, sides = width, tuple(-(-side // 2) for side in sides)
        for layers in (self.convs, self.blocks):
            layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.features = channels * math.prod(sides)

    def calibrate(self, obs: Tensor, team: Team) -> None:
        """Take the mean of these frames as the background. Whole numbers are exact in bf16."""
        if self._center:
            frame = _mean_frame(obs.float(), team).round()
            self.mean.copy_(frame.repeat(obs.shape[1], 1, 1))

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> Tensor | Patches:
        """From (B, stack, C, H, W) uint8 to the input of `forward`."""
        images = obs.flatten(1, 2).contiguous()
        if self._folds and images.is_cpu:
            patches = find_patches(images.numpy(), self.mean.float().numpy(), self._sparse)
            if patches is not None:
                return patches
        x = self._arrange(images, dtype)
        return x.sub_(self._arrange(self.mean.to(torch.uint8), dtype)) if self._center else x

    def _arrange(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._folds:
            return images.to(dtype, memory_format=torch.channels_last)
        if images.is_cpu and dtype == torch.float32:  # NumPy widens bytes eight times as fast
            return torch.from_numpy(fold(images).numpy().astype(np.float32))
        return fold(images).to(dtype)

    def forward(self, x: Tensor | Patches) -> Tensor:
        first, *others = cast(list[nn.Conv2d], self.convs)
        # The scale goes on the small weight and not on the large input.
        weight, stride = first.weight * self._scale, first.stride
        if self._folds:
            weight, stride = F.pixel_unshuffle(weight, PATCH), (1, 1)
        if isinstance(x, Patches):
            layers = [(weight, first.bias), *((conv.weight, conv.bias) for conv in others)]
            others = others[len(x.windows) - 1 :]
            x = convolve(x, cast(list[tuple[Tensor, Tensor]], layers), self._activate)
        else:
            x = self._activate(F.conv2d(x, weight, first.bias, stride))
        for conv in others:
            x = self._activate(conv(x))
        for block in self.blocks:
            x = block(x)
        return x.permute(0, 2, 3, 1).flatten(1)  # free in channels-last


class Residual(nn.Module):
    """Two convolutions beside a shortcut (He et al. 2016), which halve the sides."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs, channels, 3, stride=2, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, channels, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu_(self.second(F.relu_(self.first(x))) + self.shortcut(x))


def _mean_frame(obs: Tensor, team: Team) -> Tensor:
    count = obs.new_full((), obs.shape[0] * obs.shape[1])
    return team.mean(obs.sum(dim=(0, 1))) / team.share_of(count)


def _squash(x: Tensor) -> Tensor:
    return x.abs().log1p_().copysign_(x)
