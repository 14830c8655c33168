"""RWKV-4's block (Peng et al. 2023) takes a whole sequence, or a piece and the state before it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from playfield.kernels import wkv

STATE_ROWS = 4  # two for WKV, then the last token that each half of the block saw


class Block(nn.Module):
    """A block mixes tokens over time with WKV, and then each token's channels. Its initial weights
    depend on which `layer` of the `layers` it is."""

    def __init__(self, width: int, layer: int, layers: int, std: float) -> None:
        super().__init__()
        depth = layer / max(layers - 1, 1)
        shallowness = 1 - layer / layers
        channel = torch.arange(width)
        ramp = (channel / width) ** shallowness
        self.time_norm = nn.LayerNorm(width)
        self.channel_norm = nn.LayerNorm(width)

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
        """Return the outputs for the `wanted` ones of the tokens (B, T, C), and the state (B, 4, C)
        after all. Where `reset` (B, T) is set, everything before that token is forgotten."""
        if state is None:
            wkv_state = last_time_input = last_channel_input = None
        else:
            wkv_state = state[:, :2]
            last_time_input = state[:, 2]
            last_channel_input = state[:, 3]

        time_input = self.time_norm(x)
        before = _shifted(time_input, last_time_input, reset)
        change = time_input - before
        k = self.key(before, change)
        v = self.value(before, change)
        r = self.receptance(before, change)
        y, next_wkv_state = wkv(self.time_decay, self.time_first, k, v, wkv_state, reset)
        x = x + self.output(r.sigmoid() * y)

        channel_input = self.channel_norm(x)
        before = _shifted(channel_input, last_channel_input, reset)[:, wanted]
        change = channel_input[:, wanted] - before
        gate = self.channel_receptance(before, change).sigmoid()
        hidden = F.relu(self.channel_key(before, change))
        x = x[:, wanted] + gate * self.channel_value(hidden * hidden)
        return x, torch.cat([next_wkv_state, time_input[:, -1:], channel_input[:, -1:]], 1)


class Mixed(nn.Module):
    """This is a linear map of `mix` parts of each token and 1 - `mix` parts of the one before."""

    def __init__(self, mix: Tensor, outputs: int, std: float) -> None:
        super().__init__()
        self.mix = nn.Parameter(mix.clone())
        self.linear = _linear(len(mix), outputs, std)

    def forward(self, before: Tensor, change: Tensor) -> Tensor:
        """Return the outputs, from the tokens `before` and each token's `change` from that one."""
        result: Tensor = self.linear(torch.addcmul(before, self.mix, change))
        return result


def _linear(inputs: int, outputs: int, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


def _shifted(x: Tensor, last: Tensor | None, reset: Tensor | None) -> Tensor:
    """Return for each token the one before it, or zero at the start."""
    opening = torch.zeros_like(x[:, :1]) if last is None else last[:, None]
    before = torch.cat([opening, x[:, :-1]], 1)
    return before if reset is None else before.masked_fill(reset[..., None], 0)
