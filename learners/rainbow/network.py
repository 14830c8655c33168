"""The Q-network: an encoder, and dueling noisy streams."""

import torch
from torch import Tensor, nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.nets.encoder import Encoder, Inputs
from playfield.learners.nets.noisy import NoisyLinear
from playfield.learners.rainbow.config import RainbowConfig
from playfield.learners.rainbow.unit import LEAST_EXPONENT


def make_support(config: RainbowConfig, spec: EnvSpec) -> Tensor | None:
    """The atoms, ascending, or None for plain Q-values. Kept out of the network to stay fp32."""
    if not config.distributional:
        return None
    ends = torch.tensor(config.value_range(spec.clip_rewards), dtype=torch.float64)
    if config.atom_spacing == "even":
        return torch.linspace(ends[0], ends[1], config.atoms)
    low, high = ends.asinh()
    return torch.linspace(low, high, config.atoms, dtype=torch.float64).sinh().float()


def q_values(outputs: Tensor, support: Tensor | None) -> Tensor:
    """From the network's (B, A, atoms) to expected returns (B, A)."""
    return outputs.squeeze(-1) if support is None else (outputs.softmax(-1) * support).sum(-1)


class Stream(nn.Module):
    def __init__(self, inputs: int, units: int, outputs: int, sigma: float) -> None:
        super().__init__()
        self.hidden = NoisyLinear(inputs, units, sigma) if units else None
        self.out = NoisyLinear(units or inputs, outputs, sigma)

    def forward(self, x: Tensor, noise: torch.Generator | None) -> Tensor:
        if self.hidden is not None:
            x = self.hidden(x, noise).relu()
        outputs: Tensor = self.out(x, noise)
        return outputs.float()


class QNetwork(nn.Module):
    """Its values, times `unit`, are in the units of the rewards."""

    unit: Tensor

    def __init__(self, config: RainbowConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.encoder = Encoder(spec.obs, config)
        features = self.encoder.features
        self._atoms = atoms = config.atoms if config.distributional else 1
        units, sigma = config.stream_units, config.noise_sigma * config.noisy
        self.advantage = Stream(features, units, spec.num_actions * atoms, sigma)
        self.value = Stream(features, units, atoms, sigma) if config.dueling else None
        adapts = config.adapts_unit(spec.clip_rewards)
        first_unit = 2.0**LEAST_EXPONENT if adapts else 1.0  # the first reward raises it
        self.register_buffer("unit", torch.tensor(first_unit), persistent=adapts)

    def forward(self, inputs: Inputs, noise: torch.Generator | None = None) -> Tensor:
        """From `encoder.prepare(obs)` to fp32 (B, A, atoms): logits, or Q-values with one atom."""
        return self.streams(self.encoder(inputs), noise)

    def streams(self, x: Tensor, noise: torch.Generator | None) -> Tensor:
        """The same, from the encoder's features."""
        outputs: Tensor = self.advantage(x, noise).unflatten(1, (-1, self._atoms))
        if self.value is not None:
            outputs = outputs + (self.value(x, noise)[:, None] - outputs.mean(1, keepdim=True))
        return outputs
