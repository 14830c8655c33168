"""One trunk, with a policy head and a value head."""

from torch import Tensor, nn

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.a2c.config import A2CConfig
from playfield.learners.nets.encoder import Encoder, Inputs


class ActorCritic(nn.Module):
    def __init__(self, config: A2CConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.encoder = Encoder(spec.obs, config)
        self.policy = nn.Linear(self.encoder.features, spec.num_actions)
        self.value = nn.Linear(self.encoder.features, 1)
        if not config.layer_norm:  # torch's default would let the signal fade layer by layer
            for layer in self.encoder.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    nn.init.kaiming_normal_(layer.weight)
                    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
        # The first policy is then uniform, which is how actors play before they get any weights.
        for parameter in (*self.policy.parameters(), *self.value.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """From `encoder.prepare(obs)` to log-probabilities (B, A) and values (B,), in fp32."""
        features = self.encoder(inputs)
        return self.policy(features).float().log_softmax(1), self.value(features).float()[:, 0]
