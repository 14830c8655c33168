"""This is A2C (Mnih et al. 2016) with V-trace.

Read config, network, loss, learner and policy, in that order.
"""

from typing import TYPE_CHECKING

from typing_extensions import override

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.learners.a2c.config import PPO_PRESETS, PRESETS, A2CConfig
from playfield.learners.core.algorithm import Algorithm
from playfield.learners.core.limiters import PolicyLagLimiter
from playfield.learners.core.phase import Cost, Phase
from playfield.replay.queue import QueueTable

if TYPE_CHECKING:
    from torch import Tensor

    from playfield.actors.policy import PolicyContext
    from playfield.learners.a2c.learner import A2CLearner
    from playfield.learners.a2c.loss import Targets
    from playfield.learners.a2c.network import ActorCritic
    from playfield.learners.a2c.policy import A2CPolicy
    from playfield.learners.core.device import LearnerContext


class A2C(Algorithm[A2CConfig]):
    """A2C learns a policy and a value function from a queue of fresh rollouts.

    Its methods import torch only when they are called, since the driver and the shards need none.
    """

    Config = A2CConfig
    presets = PRESETS

    def loss(
        self, config: A2CConfig, log_probs: "Tensor", values: "Tensor", targets: "Targets"
    ) -> "dict[str, Tensor]":
        """Return each step's `loss` (B,), and any other terms to log. `log_probs` is (B, A)."""
        from playfield.learners.a2c.loss import actor_critic_terms

        return actor_critic_terms(config, log_probs, values, targets)

    @override
    def phases(self, config: A2CConfig, spec: EnvSpec) -> list[Phase]:
        queue = queue_of(config)
        speed = 2 * config.cpu_speed(spec.obs)  # one forward pass, and not three
        cost = Cost(config.passes, config.passes * config.batch_steps, speed)
        return [Phase("train", queue, PolicyLagLimiter(queue), cost)]

    @override
    def network(self, config: A2CConfig, spec: EnvSpec) -> "ActorCritic":
        from playfield.learners.a2c.network import ActorCritic

        return ActorCritic(config, spec)

    @override
    def policy(
        self, config: A2CConfig, network: "ActorCritic", context: "PolicyContext"
    ) -> "A2CPolicy":
        from playfield.learners.a2c.policy import A2CPolicy

        return A2CPolicy(config, network, context)

    @override
    def learner(
        self, config: A2CConfig, network: "ActorCritic", context: "LearnerContext"
    ) -> "A2CLearner":
        from playfield.learners.a2c.learner import A2CLearner

        return A2CLearner(config, network, context, self.loss)

    @override
    def discount(self, config: A2CConfig) -> float:
        return config.gamma

    @override
    def load_statistics(self, network: "ActorCritic", state: Weights) -> None:
        network.load_statistics(state)


class PPO(A2C):
    """PPO (Schulman et al. 2017) is A2C with several passes over a rollout, in clipped steps."""

    presets = PPO_PRESETS


def queue_of(config: A2CConfig) -> QueueTable:
    """Return the queue that these settings describe."""
    return QueueTable(
        config.rollout_steps, config.gamma, config.rollouts_per_update, config.max_lag_updates
    )
