"""Rainbow explores with this layer."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class NoisyLinear(nn.Linear):
    """This linear layer has learned, factorised Gaussian noise (Fortunato et al. 2018).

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
        """Turn (B, ..., inputs) into (B, ..., outputs), with noise from the generator if there is
        one. All of a row shares its noise."""
        y: Tensor = super().forward(x)
        if not self._noisy or noise is None:
            return y
        sizes = [self.in_features, self.out_features]
        rows = len(x), *[1] * (x.ndim - 2)
        draw = torch.randn(*rows, sum(sizes), generator=noise, device=x.device)
        signed_roots = draw.abs().sqrt_().copysign_(draw).to(y.dtype)
        e_in, e_out = signed_roots.split_with_sizes(sizes, -1)
        return y + e_out * F.linear(x * e_in, self.weight_sigma, self.bias_sigma)
