"""A2C's network is one trunk, with a policy head and a value head."""

import torch
from torch import Tensor, nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.learners.core.config.sections import NetworkConfig
from playfield.learners.nets.encoder import Encoder, Obs


class ActorCritic(nn.Module):
    """The network's value head predicts in units of `return_scale`, around `return_mean`."""

    return_mean: Tensor
    return_variance: Tensor

    def __init__(self, config: NetworkConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.encoder = Encoder(spec.obs, config)
        self.policy = nn.Linear(self.encoder.features, spec.num_actions)
        self.value = nn.Linear(self.encoder.features, 1)
        if not config.layer_norm:  # torch's default would let the signal fade layer by layer
            for layer in self.encoder.own_layers():
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))
        # The first policy is then uniform, which is how actors play before they get any weights.
        for parameter in (*self.policy.parameters(), *self.value.parameters()):
            nn.init.zeros_(parameter)
        # Acting needs neither, so they are saved with the learner and not with the weights.
        self.register_buffer("return_mean", torch.zeros(()), persistent=False)
        self.register_buffer("return_variance", torch.zeros(()), persistent=False)

    @property
    def return_scale(self) -> Tensor:
        """Return the returns' standard deviation, but at least 1, so that noise is not blown up."""
        return self.return_variance.sqrt().clamp(min=1)

    def forward(self, obs: Obs) -> tuple[Tensor, Tensor]:
        """Return log-probabilities (B, A), and values (B,) in the units of the rewards."""
        log_probs, values = self.heads(obs)
        return log_probs, values * self.return_scale + self.return_mean

    def heads(self, obs: Obs) -> tuple[Tensor, Tensor]:
        """Return log-probabilities (B, A), and values (B,) in the value head's units, in fp32."""
        features = self.encoder(obs)
        return self.policy(features).float().log_softmax(1), self.value(features).float()[:, 0]

    def load_statistics(self, state: Weights) -> None:
        """Take the mean and the variance of the returns from a learner's saved state."""
        self.return_mean.fill_(float(state["mean"]))
        self.return_variance.fill_(float(state["variance"]))
