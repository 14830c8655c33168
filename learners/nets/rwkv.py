"""RWKV-4's block (Peng et al. 2023). It takes a whole sequence, or a piece and the state before."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from playfield.kernels import wkv

STATE_ROWS = 4  # two for WKV, then the last token that each half of the block saw


class Block(nn.Module):
    def __init__(self, width: int, layer: int, layers: int, std: float) -> None:
        super().__init__()
        depth, shallowness = layer / max(layers - 1, 1), 1 - layer / layers
        channel = torch.arange(width)
        ramp = (channel / width) ** shallowness
        self.time_norm, self.channel_norm = nn.LayerNorm(width), nn.LayerNorm(width)

        self.time_decay = nn.Parameter(-5 + 8 * (channel / (width - 1)) ** (0.7 + 1.3 * depth))
        self.time_first = nn.Parameter(math.log(0.3) + 0.5 * ((channel + 1) % 3 - 1))
        self.key = Mixed(ramp, width, std=0)
        self.value = Mixed(ramp + 0.3 * depth, width, std)
        self.receptance = Mixed(ramp.sqrt(), width, std=0)
        self.output = _linear(width, width, std=0)

        self.channel_key = Mixed(ramp, 4 * width, std)
        self.channel_receptance = Mixed(ramp, width, std=0)
        self.channel_value = _linear(4 * width, width, std=0)

    def forward(
        self, x: Tensor, state: Tensor | None, reset: Tensor | None, wanted: slice
    ) -> tuple[Tensor, Tensor]:
        """From tokens (B, T, C) to the `wanted` ones among them, and the state (B, 4, C) after all.
        Where `reset` (B, T) is set, everything before that token is forgotten."""
        seen = self.time_norm(x)
        before = _shifted(seen, None if state is None else state[:, 2], reset)
        change = seen - before
        k, v, r = (each(before, change) for each in (self.key, self.value, self.receptance))
        past = None if state is None else state[:, :2]
        y, past = wkv(self.time_decay, self.time_first, k, v, past, reset)
        x = x + self.output(r.sigmoid() * y)

        mixed = self.channel_norm(x)
        before = _shifted(mixed, None if state is None else state[:, 3], reset)[:, wanted]
        change = mixed[:, wanted] - before
        gate = self.channel_receptance(before, change).sigmoid()
        hidden = F.relu(self.channel_key(before, change))
        x = x[:, wanted] + gate * self.channel_value(hidden * hidden)
        return x, torch.cat([past, seen[:, -1:], mixed[:, -1:]], 1)


class Mixed(nn.Module):
    """A linear map of `mix` parts of each token and 1 - `mix` parts of the one before."""

    def __init__(self, mix: Tensor, outputs: int, std: float) -> None:
        super().__init__()
        self.mix = nn.Parameter(mix.clone())
        self.linear = _linear(len(mix), outputs, std)

    def forward(self, before: Tensor, change: Tensor) -> Tensor:
        result: Tensor = self.linear(torch.addcmul(before, self.mix, change))
        return result


def _linear(inputs: int, outputs: int, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


def _shifted(x: Tensor, last: Tensor | None, reset: Tensor | None) -> Tensor:
    """For each token the one before it, or zero at the start."""
    opening = torch.zeros_like(x[:, :1]) if last is None else last[:, None]
    before = torch.cat([opening, x[:, :-1]], 1)
    return before if reset is None else before.masked_fill(reset[..., None], 0)
