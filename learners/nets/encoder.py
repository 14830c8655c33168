"""From stacked frames to features: a tower for each image, with the vectors joined after."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from playfield.learners.core.config.sections import NetworkConfig
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.nets._sparse import Patches, convolve, find_patches
from playfield.learners.nets.pixels import PATCH, fold, pixels_of
from playfield.learners.nets.scaling import byte_gain, float_gain, squash, vector_scaling
from playfield.learners.nets.towers import TOWERS, VECTOR_FEATURES
from playfield.replay.spec import ObsSpec, View

Inputs = list[Tensor | Patches]  # one for each view


class Encoder(nn.Module):
    """`prepare` is apart from `forward` so that several passes can share its work."""

    def __init__(self, spec: ObsSpec, config: NetworkConfig) -> None:
        super().__init__()
        self._images = [(view, place) for view, place in spec.places.items() if view.is_image]
        self._vectors = [place for view, place in spec.places.items() if not view.is_image]
        towers = [ImageTower(view, spec.stack, config) for view, _ in self._images]
        self._towers, self.towers = towers, nn.ModuleList(towers)
        self.features = sum(tower.features for tower in towers)
        if numbers := sum(view.shape[0] for view in spec.views if not view.is_image):
            self.vectors = VectorTower(numbers, spec.stack, config)
            self.features += VECTOR_FEATURES
        self.shared = nn.Sequential()
        if units := config.hidden_units:
            norm = nn.LayerNorm(units) if config.layer_norm else nn.Identity()
            self.shared.extend([nn.Linear(self.features, units), norm, nn.ReLU()])
            self.features = units

    def calibrate(self, obs: Tensor, parallel: DataParallel) -> None:
        """Learn how to centre and scale the inputs from these first observations."""
        if self._vectors:
            self.vectors.calibrate(self._numbers(obs), parallel)
        for tower, (view, place) in zip(self._towers, self._images, strict=True):
            tower.calibrate(pixels_of(view, obs[..., place]), parallel)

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
    offset: Tensor
    gain: Tensor

    def __init__(self, numbers: int, stack: int, config: NetworkConfig) -> None:
        super().__init__()
        self._center, self._scales = config.center_inputs, config.scale_inputs
        self.register_buffer("mean", torch.zeros(numbers))
        self.register_buffer("offset", torch.zeros(numbers), persistent=self._scales)
        self.register_buffer("gain", torch.ones(numbers), persistent=self._scales)
        self.linear = nn.Linear(stack * numbers, VECTOR_FEATURES)

    def calibrate(self, obs: Tensor, parallel: DataParallel) -> None:
        if self._scales:
            offset, gain = vector_scaling(obs.flatten(0, 1), parallel, self._center)
            self.offset.copy_(offset)
            self.gain.copy_(gain)
        if self._center:
            self.mean.copy_(_mean_frame(self._squashed(obs), parallel).bfloat16())

    def _squashed(self, obs: Tensor) -> Tensor:
        return squash((obs - self.offset) * self.gain if self._scales else obs)

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> Tensor:
        """From (B, stack, numbers) float32 to the input of `forward`."""
        return (self._squashed(obs) - self.mean).flatten(1).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu_(self.linear(x))


class ImageTower(nn.Module):
    """Convolutions over a stack of images.

    Where the first stride is 4, `prepare` folds each 4x4 patch into channels, which turns the first
    convolution into one of stride 1 with the same result. That reaches channels-last by moving
    whole words, where the usual transposition moves single bytes and costs as much as a forward
    pass on a CPU. There, the first layers also skip what the images share (see sparse.py).
    """

    mean: Tensor
    gain: Tensor

    def __init__(self, view: View, stack: int, config: NetworkConfig) -> None:
        super().__init__()
        layout, channels, sides = TOWERS[config.tower], stack * view.shape[0], view.shape[1:]
        pads, self.features = layout.fit(sides)
        _, kernel, stride = layout.convs[0]
        fits_patches = stride == PATCH and not any(size % PATCH for size in (kernel, *sides))
        self._floats, self._folds = view.floats, fits_patches and not view.floats
        self._activate = F.leaky_relu_ if layout.leaky else F.relu_
        self._center, self._scales = config.center_inputs, config.scale_inputs
        self._scale = (4 if self._center else 1) / 255  # centred pixels are mostly near zero
        self.register_buffer("mean", torch.zeros(1, channels, *sides))
        gain = torch.ones((channels, 1, 1) if view.floats else ())
        self.register_buffer("gain", gain, persistent=self._scales)
        self.convs = nn.ModuleList()
        self._sparse = [(kernel // PATCH, 1)]  # the (kernel, stride) of layers that may be
        for (width, kernel, stride), pad in zip(layout.convs, pads, strict=True):
            if len(self._sparse) == len(self.convs) and kernel > 1 and not pad:
                self._sparse.append((kernel, stride))
            self.convs.append(conv := nn.Conv2d(channels, width, kernel, stride, pad))
            if layout.kaiming:
                nn.init.kaiming_normal_(conv.weight)
                nn.init.zeros_(conv.get_parameter("bias"))
            channels = width
        self.blocks = nn.ModuleList()
        for width in layout.blocks:
            self.blocks.append(Residual(channels, width))
            channels = width
        for layers in (self.convs, self.blocks):
            layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def calibrate(self, obs: Tensor, parallel: DataParallel) -> None:
        """Take the mean of these frames as the background. Whole numbers are exact in bf16."""
        stack, frames = obs.shape[1], obs.flatten(0, 1)
        if self._center:
            frame = _mean_frame(obs.float(), parallel)
            self.mean.copy_((frame if self._floats else frame.round()).repeat(stack, 1, 1))
        if self._scales and self._floats:
            self.gain.copy_(float_gain(frames, parallel, self._center).repeat(stack)[:, None, None])
        elif self._scales:
            self.gain.copy_(byte_gain(frames, parallel))

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> Tensor | Patches:
        """From (B, stack, C, H, W) to the input of `forward`."""
        images = obs.flatten(1, 2).contiguous()
        if self._floats:
            scaled = squash((images - self.mean).mul_(self.gain))
            return scaled.to(dtype, memory_format=torch.channels_last)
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
        weight, stride = first.weight, first.stride
        if not self._floats:  # the scale goes on the small weight and not on the large input
            weight = weight * self._scale * self.gain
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


def _mean_frame(obs: Tensor, parallel: DataParallel) -> Tensor:
    count = obs.new_full((), obs.shape[0] * obs.shape[1])
    return parallel.mean(obs.sum(dim=(0, 1))) / parallel.share_of(count)
