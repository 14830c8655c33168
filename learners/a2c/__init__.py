"""A2C (Mnih et al. 2016) with V-trace. Read config, network, loss, learner and policy, in order."""

from typing import TYPE_CHECKING

from playfield.learners.a2c.config import PRESETS, A2CConfig
from playfield.learners.core.algorithm import Learner, QueueNeeds

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.actors.interfaces import ActorContext, Policy
    from playfield.learners.core.device import Device
    from playfield.replay.table import Table


class A2C:
    """Imports wait until they are needed: the driver and the queue never load torch."""

    config_type = A2CConfig
    presets = PRESETS

    def needs(self, config: A2CConfig, spec: "EnvSpec") -> QueueNeeds:
        return QueueNeeds(
            rollout_steps=config.rollout_steps,
            rollouts_per_update=config.rollouts_per_update,
            max_lag_updates=config.max_lag_updates,
            replay_ratio=config.passes,
            cpu_samples_per_second=2 * config.cpu_speed(spec.obs),  # one forward pass, not three
        )

    def table(self, config: A2CConfig, spec: "EnvSpec", capacity: int) -> "Table":
        from playfield.replay.queue import QueueTable

        return QueueTable(config.rollout_steps, config.rollouts_per_update)

    def policy(self, config: A2CConfig, spec: "EnvSpec", context: "ActorContext") -> "Policy":
        from playfield.learners.a2c.policy import A2CPolicy

        return A2CPolicy(config, spec, context)

    def learner(self, config: A2CConfig, spec: "EnvSpec", compute: "Device", seed: int) -> Learner:
        from playfield.learners.a2c.learner import A2CLearner

        return A2CLearner(config, spec, compute, seed)

    def discount(self, config: A2CConfig) -> float:
        return config.gamma
