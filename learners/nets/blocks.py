"""The deeper towers are built from these blocks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_FIRST_ITERATIONS = 15


class Residual(nn.Module):
    """A block is two convolutions beside a shortcut (He et al. 2016), and halves the sides."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs, channels, 3, stride=2, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, channels, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        """Turn (B, inputs, H, W) into (B, channels, H / 2, W / 2), with the sides rounded up."""
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def impala_layers(inputs: int, widths: tuple[int, ...]) -> list[nn.Module]:
    """Return IMPALA's stages (Espeholt et al. 2018), as Clark et al. (2025) change them. Each stage
    halves the sides, and so does the last pooling."""
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
        layers += [SpectralResidual(width), SpectralResidual(width)]
        inputs = width
    # From 11x11, these windows are those of an adaptive pooling to 6x6, which ONNX lacks.
    return [*layers, nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]


class SpectralResidual(nn.Module):
    """This block adds the result of two normalised convolutions to its input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = SpectralConv(channels)
        self.second = SpectralConv(channels)

    def forward(self, x: Tensor) -> Tensor:
        """Turn (B, channels, H, W) into the same shape."""
        change: Tensor = self.second(self.first(x.relu()).relu())
        return x + change


class SpectralConv(nn.Conv2d):
    """This 3x3 convolution divides its weight by the largest singular value (Miyato et al. 2018).

    Torch's own parametrization can neither be pickled nor run with weights in bf16.
    """

    direction: Tensor  # the left singular vector, which each training pass refines

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)
        self.register_buffer("direction", torch.randn(channels, 1, 1, 1))
        for _ in range(_FIRST_ITERATIONS):
            self._iterate()

    def forward(self, x: Tensor) -> Tensor:
        """Turn (B, channels, H, W) into the same shape."""
        if self.training and torch.is_grad_enabled():
            self._iterate()
        # The copy stays as it is for the backward pass, whatever later passes do.
        singular_value = self._right_vector(self.direction.clone()).norm()
        weight = (self.weight / singular_value).to(self.weight.dtype)
        return F.conv2d(x, weight, self.bias, padding=1)

    @torch.no_grad()
    def _iterate(self) -> None:
        left = (self.weight * self._right_vector(self.direction)).sum((1, 2, 3), keepdim=True)
        self.direction.copy_(F.normalize(left, dim=0))

    def _right_vector(self, left: Tensor) -> Tensor:
        return (self.weight * left).sum(0)  # autocast would round a matrix product
