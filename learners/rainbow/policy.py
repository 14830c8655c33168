"""Rainbow acts greedily, and explores with its noisy layers or with random actions."""

import torch
from torch import Tensor
from typing_extensions import override

from playfield.actors.interfaces import PolicyOutput, TimeStep
from playfield.actors.policy import Exploration, Policy, PolicyContext, PolicyState
from playfield.learners.nets.precision import cast_parameters
from playfield.learners.rainbow.config import RainbowConfig
from playfield.learners.rainbow.loss import expected_values
from playfield.learners.rainbow.network import QNetwork


def epsilons(config: RainbowConfig, exploration: Exploration) -> Tensor | float:
    """Return the share of random actions, for all envs or for each."""
    if exploration.position is None:
        return config.eval_epsilon
    final = _final_epsilons(config, exploration.position)
    if exploration.progress >= config.epsilon_decay_fraction:
        return final
    return 1 - (1 - final) * (exploration.progress / config.epsilon_decay_fraction)


def _final_epsilons(config: RainbowConfig, position: Tensor) -> Tensor | float:
    if config.epsilon is not None:
        return config.epsilon
    if config.noisy:
        return 0.0
    # Horgan et al. 2018, counting envs where the paper counts actors.
    return torch.pow(0.4, 1 + 7 * position)


class RainbowPolicy(Policy[RainbowConfig, QNetwork]):
    """This policy plays at random until the first weights arrive, which is the warm-up."""

    def __init__(self, config: RainbowConfig, network: QNetwork, context: PolicyContext) -> None:
        super().__init__(config, network, context)
        cast_parameters(network, context.dtype)
        self._noise = torch.Generator(context.device).manual_seed(context.seed)

    @override
    def act(
        self, timestep: TimeStep[Tensor], state: PolicyState, exploration: Exploration
    ) -> PolicyOutput[Tensor]:
        count = len(timestep.obs)
        if exploration.has_weights:
            noise = self._noise if exploration.training else None
            logits = self.network.logits(timestep.obs, noise)
            q_values = expected_values(logits, self.network.support)
            action = self.epsilon_greedy(q_values, epsilons(self.config, exploration))
        else:
            q_values = torch.zeros(count, self.context.spec.num_actions, device=self.context.device)
            action = self.random_actions(count)
        if not self.config.actor_priorities:
            return PolicyOutput(action)
        q_values = q_values * self.network.unit
        q_taken = q_values.gather(1, action[:, None])[:, 0]
        return PolicyOutput(action, {"q_taken": q_taken, "q_best": q_values.amax(1)})

    @override
    def outputs(self, timestep: TimeStep[Tensor], state: PolicyState) -> dict[str, Tensor]:
        return {"q_values": self.network(timestep.obs)}
