"""This is Rainbow (Hessel et al. 2018).

Read config, presets, network, loss, learner and policy, in that order.
"""

from typing import TYPE_CHECKING

from typing_extensions import override

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core.algorithm import Algorithm
from playfield.learners.core.limiters import ReplayRatioLimiter
from playfield.learners.core.phase import Cost, Phase
from playfield.learners.rainbow.config import RainbowConfig
from playfield.learners.rainbow.presets import DQN_PRESETS, PRESETS
from playfield.replay.prioritized.table import PrioritizedTable

if TYPE_CHECKING:
    from torch import Tensor

    from playfield.actors.policy import PolicyContext
    from playfield.learners.core.device import LearnerContext
    from playfield.learners.rainbow.learner import RainbowLearner
    from playfield.learners.rainbow.loss import Transitions
    from playfield.learners.rainbow.network import QNetwork
    from playfield.learners.rainbow.policy import RainbowPolicy


class Rainbow(Algorithm[RainbowConfig]):
    """Rainbow learns Q-values from a prioritized replay.

    Its methods import torch only when they are called, since the driver and the shards need none.
    """

    Config = RainbowConfig
    presets = PRESETS

    def loss(self, config: RainbowConfig, step: "Transitions") -> "tuple[Tensor, Tensor]":
        """Return each transition's loss and its new priority, both (B,)."""
        from playfield.learners.rainbow.loss import rainbow_loss

        return rainbow_loss(config, step)

    @override
    def phases(self, config: RainbowConfig, spec: EnvSpec) -> list[Phase]:
        config.value_range(spec.clip_rewards)  # refuses an empty range before workers start
        replay = PrioritizedTable(
            capacity=config.capacity,
            batch_size=config.batch_size,
            stack=spec.obs.stack,
            gamma=config.gamma,
            n_step=config.n_step,
            alpha=config.priority_alpha if config.prioritized else 0,
            actor_priorities=config.actor_priorities,
        )
        limiter = ReplayRatioLimiter(replay, config.replay_ratio, config.warmup_steps)
        cost = Cost(config.replay_ratio, config.batch_size, config.cpu_speed(spec.obs))
        return [Phase("train", replay, limiter, cost)]

    @override
    def network(self, config: RainbowConfig, spec: EnvSpec) -> "QNetwork":
        from playfield.learners.rainbow.network import QNetwork

        return QNetwork(config, spec)

    @override
    def policy(
        self, config: RainbowConfig, network: "QNetwork", context: "PolicyContext"
    ) -> "RainbowPolicy":
        from playfield.learners.rainbow.policy import RainbowPolicy

        return RainbowPolicy(config, network, context)

    @override
    def learner(
        self, config: RainbowConfig, network: "QNetwork", context: "LearnerContext"
    ) -> "RainbowLearner":
        from playfield.learners.rainbow.learner import RainbowLearner

        return RainbowLearner(config, network, context, self.loss)

    @override
    def discount(self, config: RainbowConfig) -> float:
        return config.gamma


class DQN(Rainbow):
    """DQN (Mnih et al. 2015) is Rainbow with its six parts turned off."""

    presets = DQN_PRESETS
