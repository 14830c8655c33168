"""The Q-network is an encoder, followed by dueling noisy streams."""

import math

import torch
from torch import Tensor, nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.nets.encoder import Encoder, Obs
from playfield.learners.nets.noisy import NoisyLinear
from playfield.learners.rainbow.config import COSINES, RainbowConfig
from playfield.learners.rainbow.loss import expected_values
from playfield.learners.rainbow.unit import LEAST_EXPONENT


def make_support(config: RainbowConfig, spec: EnvSpec) -> Tensor | None:
    """Return the atoms in ascending order, or None for quantiles and plain Q-values."""
    if not config.has_atoms:
        return None
    ends = torch.tensor(config.value_range(spec.clip_rewards), dtype=torch.float64)
    if config.atom_spacing == "even":
        return torch.linspace(ends[0], ends[1], config.atoms)
    low, high = ends.asinh()
    return torch.linspace(low, high, config.atoms, dtype=torch.float64).sinh().float()


class Stream(nn.Module):
    """A stream is a noisy output layer, after a noisy hidden layer if it has any `units`."""

    def __init__(self, inputs: int, units: int, outputs: int, sigma: float) -> None:
        super().__init__()
        self.hidden = NoisyLinear(inputs, units, sigma) if units else None
        self.out = NoisyLinear(units or inputs, outputs, sigma)

    def forward(self, x: Tensor, noise: torch.Generator | None) -> Tensor:
        """Turn features (B, ..., inputs) into fp32 (B, ..., outputs)."""
        if self.hidden is not None:
            x = self.hidden(x, noise).relu()
        outputs: Tensor = self.out(x, noise)
        return outputs.float()


class FractionEmbedding(nn.Linear):
    """IQN (Dabney et al. 2018) asks for a quantile by multiplying the features with this."""

    frequencies: Tensor
    midpoints: Tensor

    def __init__(self, quantiles: int, features: int) -> None:
        super().__init__(COSINES, features)
        midpoints = (torch.arange(quantiles)[None] + 0.5) / quantiles
        self.register_buffer("frequencies", math.pi * torch.arange(COSINES), persistent=False)
        self.register_buffer("midpoints", midpoints, persistent=False)

    def forward(self, fractions: Tensor | None) -> Tensor:
        """Turn fractions (B, N) into (B, N, features). Without any, take evenly spaced ones."""
        fractions = self.midpoints if fractions is None else fractions
        cosines = (fractions[..., None] * self.frequencies).cos()
        return super().forward(cosines.to(self.weight.dtype)).relu()


class QNetwork(nn.Module):
    """The network predicts each action's distribution of returns, in a `unit` that follows their
    size."""

    unit: Tensor
    support: Tensor | None

    def __init__(self, config: RainbowConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.encoder = Encoder(spec.obs, config)
        features = self.encoder.features
        atoms = config.atoms if config.has_atoms else 1
        self._atoms = atoms
        units = config.stream_units
        sigma = config.noise_sigma if config.noisy else 0.0
        self.advantage = Stream(features, units, spec.num_actions * atoms, sigma)
        self.value = Stream(features, units, atoms, sigma) if config.dueling else None
        self.embedding = FractionEmbedding(config.quantiles, features) if config.quantiles else None
        adapts = config.adapts_unit(spec.clip_rewards)
        first_unit = 2.0**LEAST_EXPONENT if adapts else 1.0  # the first reward raises it
        self.register_buffer("unit", torch.tensor(first_unit), persistent=adapts)
        self.register_buffer("support", make_support(config, spec), persistent=False)

    def forward(self, obs: Obs) -> Tensor:
        """Return the Q-values (B, A), in the units of the rewards, with the noise off."""
        return expected_values(self.logits(obs), self.support) * self.unit

    def logits(
        self, obs: Obs, noise: torch.Generator | None = None, fractions: Tensor | None = None
    ) -> Tensor:
        """Return fp32 (B, A, atoms): the logits of atoms. Without atoms they are values in `unit`s:
        the quantiles at these `fractions` (B, N), or one Q-value."""
        return self.streams(self.encoder(obs), noise, fractions)

    def streams(
        self, features: Tensor, noise: torch.Generator | None, fractions: Tensor | None = None
    ) -> Tensor:
        """Return what `logits` does, from the encoder's features."""
        if self.embedding is None:
            return self._dueling(features, noise)
        by_fraction = self._dueling(features[:, None] * self.embedding(fractions), noise)
        return by_fraction[..., 0].transpose(1, 2)

    def _dueling(self, x: Tensor, noise: torch.Generator | None) -> Tensor:
        advantages: Tensor = self.advantage(x, noise).unflatten(-1, (-1, self._atoms))
        if self.value is None:
            return advantages
        value: Tensor = self.value(x, noise).unsqueeze(-2)
        return advantages + (value - advantages.mean(-2, keepdim=True))
