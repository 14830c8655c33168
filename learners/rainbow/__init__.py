"""Rainbow (Hessel et al. 2018). Read config, network, loss, learner and policy, in that order."""

from typing import TYPE_CHECKING

from playfield.learners.core.algorithm import Learner, ReplayNeeds
from playfield.learners.rainbow.config import PRESETS, RainbowConfig

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.actors.interfaces import ActorContext, Policy
    from playfield.learners.core.device import Device
    from playfield.replay.table import Table


class Rainbow:
    """Imports wait until they are needed: the driver and the shards never load torch."""

    config_type = RainbowConfig
    presets = PRESETS

    def needs(self, config: RainbowConfig, spec: "EnvSpec") -> ReplayNeeds:
        config.value_range(spec.clip_rewards)  # refuses an empty range before workers start
        return ReplayNeeds(
            warmup_steps=config.warmup_steps,
            batch_size=config.batch_size,
            replay_ratio=config.replay_ratio,
            capacity=config.capacity,
            reach=spec.obs.stack + config.n_step,
            cpu_samples_per_second=config.cpu_speed(spec.obs),
        )

    def table(self, config: RainbowConfig, spec: "EnvSpec", capacity: int) -> "Table":
        from playfield.replay.prioritized.shard import ReplaySettings
        from playfield.replay.prioritized.table import PrioritizedTable

        settings = ReplaySettings(
            capacity,
            spec.obs.stack,
            config.n_step,
            config.gamma,
            alpha=config.priority_alpha if config.prioritized else 0,
            actor_priorities=config.actor_priorities,
        )
        share = config.batch_size // config.learners
        return PrioritizedTable(settings, share, config.publish_every_updates)

    def policy(self, config: RainbowConfig, spec: "EnvSpec", context: "ActorContext") -> "Policy":
        from playfield.learners.rainbow.policy import RainbowPolicy

        return RainbowPolicy(config, spec, context)

    def learner(
        self, config: RainbowConfig, spec: "EnvSpec", compute: "Device", seed: int
    ) -> Learner:
        from playfield.learners.rainbow.learner import RainbowLearner

        return RainbowLearner(config, spec, compute, seed)

    def discount(self, config: RainbowConfig) -> float:
        return config.gamma
