"""A2C draws each action from its policy head."""

from torch import Tensor
from typing_extensions import override

from playfield.actors.interfaces import PolicyOutput, TimeStep
from playfield.actors.policy import Exploration, Policy, PolicyContext, PolicyState
from playfield.learners.a2c.config import A2CConfig
from playfield.learners.a2c.network import ActorCritic
from playfield.learners.nets.precision import cast_parameters


class A2CPolicy(Policy[A2CConfig, ActorCritic]):
    """This policy stores each action's log-probability, with which the learner corrects for lag."""

    def __init__(self, config: A2CConfig, network: ActorCritic, context: PolicyContext) -> None:
        super().__init__(config, network, context)
        cast_parameters(network, context.dtype)

    @override
    def act(
        self, timestep: TimeStep[Tensor], state: PolicyState, exploration: Exploration
    ) -> PolicyOutput[Tensor]:
        log_probs, _ = self.network.heads(timestep.obs)
        is_greedy = self.config.eval_greedy and not exploration.training
        action = self.sample(log_probs, temperature=0 if is_greedy else 1)
        return PolicyOutput(action, {"log_prob": log_probs.gather(1, action[:, None])[:, 0]})

    @override
    def outputs(self, timestep: TimeStep[Tensor], state: PolicyState) -> dict[str, Tensor]:
        log_probs, values = self.network(timestep.obs)
        return {"probabilities": log_probs.exp(), "value": values}
