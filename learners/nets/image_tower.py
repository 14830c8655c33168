"""The built-in towers are convolutions over a stack of images."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from playfield.kernels.capture import is_recording, may_take_shortcuts
from playfield.learners.core.config.sections import NetworkConfig
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.nets._sparse import Patches, convolve, find_patches
from playfield.learners.nets.blocks import Residual, impala_layers
from playfield.learners.nets.pixels import PATCH, fold
from playfield.learners.nets.scaling import byte_gain, float_gain, mean_frame, squash
from playfield.learners.nets.towers import TOWERS
from playfield.replay.spec import View


class ImageTower(nn.Module):
    """A tower applies convolutions to a stack of images.

    `forward` is the plain form. Training and play use `prepare` and `encode`, which give the same
    result faster.

    Where the first stride is 4, `prepare` folds each 4x4 patch into channels, which turns the first
    convolution into one of stride 1 with the same result. That reaches channels-last by moving
    whole words, where the usual transposition moves single bytes and costs as much as a forward
    pass on a CPU. There, the first layers also skip what the images share (see _sparse.py).
    """

    mean: Tensor
    gain: Tensor

    def __init__(self, view: View, stack: int, config: NetworkConfig) -> None:
        super().__init__()
        layout = TOWERS[config.tower]
        channels = stack * view.shape[0]
        sides = view.shape[1:]
        pads, self.features = layout.fit(sides)
        _, first_kernel, first_stride = layout.convs[0] if layout.convs else (0, 1, 1)
        is_whole_patches = all(size % PATCH == 0 for size in (first_kernel, *sides))
        self._floats = view.floats
        self._folds = first_stride == PATCH and is_whole_patches and not view.floats
        self._is_leaky = layout.leaky
        self._center = config.center_inputs
        self._scales = config.scale_inputs
        self._scale = (4 if self._center else 1) / 255  # centred pixels are mostly near zero
        self.register_buffer("mean", torch.zeros(1, channels, *sides))
        gain = torch.ones((channels, 1, 1) if view.floats else ())
        self.register_buffer("gain", gain, persistent=self._scales)

        # This lists the (kernel, stride) of the first layers, as far as they can be sparse.
        self._sparse = [(first_kernel // PATCH, 1)]
        for (_, kernel, stride), pad in zip(layout.convs[1:], pads[1:], strict=True):
            if kernel == 1 or pad:
                break
            self._sparse.append((kernel, stride))

        self.convs = nn.ModuleList()
        for (width, kernel, stride), pad in zip(layout.convs, pads, strict=True):
            conv = nn.Conv2d(channels, width, kernel, stride, pad)
            if layout.kaiming:
                nn.init.kaiming_normal_(conv.weight)
                nn.init.zeros_(conv.get_parameter("bias"))
            self.convs.append(conv)
            channels = width
        self.blocks = nn.ModuleList()
        for width in layout.blocks:
            self.blocks.append(Residual(channels, width))
            channels = width
        if layout.stages:
            self.blocks.extend(impala_layers(channels, layout.stages))
        for layers in (self.convs, self.blocks):
            layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def calibrate(self, obs: Tensor, parallel: DataParallel) -> None:
        """Take the mean of these frames as the background. Whole numbers are exact in bf16."""
        stack = obs.shape[1]
        frames = obs.flatten(0, 1)
        if self._center:
            frame = mean_frame(obs.float(), parallel)
            self.mean.copy_((frame if self._floats else frame.round()).repeat(stack, 1, 1))
        if self._scales and self._floats:
            self.gain.copy_(float_gain(frames, parallel, self._center).repeat(stack)[:, None, None])
        elif self._scales:
            self.gain.copy_(byte_gain(frames, parallel))

    def prepare(self, obs: Tensor, dtype: torch.dtype) -> Tensor | Patches:
        """Turn (B, stack, C, H, W) into the input of `encode`."""
        images = obs.flatten(1, 2).contiguous()
        if self._floats:
            scaled = squash((images - self.mean).mul_(self.gain))
            return scaled.to(dtype, memory_format=torch.channels_last)
        if self._folds and images.is_cpu and may_take_shortcuts():
            patches = find_patches(images.numpy(), self.mean.float().numpy(), self._sparse)
            if patches is not None:
                return patches
        x = self._arrange(images, dtype)
        return x.sub_(self._arrange(self.mean.to(torch.uint8), dtype)) if self._center else x

    def _arrange(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._folds:
            return images.to(dtype, memory_format=torch.channels_last)
        # NumPy widens bytes eight times as fast.
        if images.is_cpu and dtype == torch.float32 and not is_recording():
            return torch.from_numpy(fold(images).numpy().astype(np.float32))
        return fold(images).to(dtype)

    def encode(self, x: Tensor | Patches) -> Tensor:
        """Return the features (B, F) of what `prepare` gave."""
        if isinstance(x, Tensor) and not self.convs:
            return self._finish(x if self._floats else x * (self._scale * self.gain))
        activate = F.leaky_relu_ if self._is_leaky else F.relu_
        first, *others = cast(list[nn.Conv2d], self.convs)
        weight: Tensor = first.weight
        stride = first.stride
        if not self._floats:  # the scale goes on the small weight and not on the large input
            weight = weight * self._scale * self.gain
        if self._folds:
            weight = F.pixel_unshuffle(weight, PATCH)
            stride = (1, 1)
        if isinstance(x, Patches):
            layers = [(weight, first.bias), *((conv.weight, conv.bias) for conv in others)]
            others = others[len(x.windows) - 1 :]
            x = convolve(x, cast(list[tuple[Tensor, Tensor]], layers), activate)
        else:
            x = activate(F.conv2d(x, weight, first.bias, stride))
        for conv in others:
            x = activate(conv(x))
        return self._finish(x)

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of images (B, stack * C, H, W), as floats in the env's own range.
        Each layer is called as a module, and nothing is changed in place."""
        x = (images - self.mean) * self.gain
        x = squash(x) if self._floats else x * self._scale
        for conv in self.convs:
            x = F.leaky_relu(conv(x)) if self._is_leaky else F.relu(conv(x))
        return self._finish(x)

    def _finish(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x.permute(0, 2, 3, 1).flatten(1)  # free in channels-last
