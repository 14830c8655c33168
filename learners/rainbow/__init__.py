"""Rainbow (Hessel et al. 2018). Read config, network, loss, learner and policy, in that order."""

from typing import TYPE_CHECKING

from learners.algorithm import Learner, Needs
from learners.rainbow.config import PRESETS, RainbowConfig

if TYPE_CHECKING:
    from actors.interfaces import EnvSpec, Policy, Seat
    from learners.compute import Compute
    from replay.prioritized import ReplaySettings


class Rainbow:
    """Imports wait until they are needed: the driver and the shards never load torch."""

    config_type = RainbowConfig
    presets = PRESETS

    def needs(self, config: RainbowConfig, spec: "EnvSpec") -> Needs:
        config.value_range(spec.clip_rewards)  # refuses an empty range before workers start
        speed = {"small": 3_000, "nature": 1_000}[config.tower] if spec.obs.is_image else 4_000
        return Needs(
            warmup_steps=config.warmup_steps,
            batch_size=config.batch_size,
            replay_ratio=config.replay_ratio,
            capacity=config.capacity,
            reach=spec.obs.stack + config.n_step,
            cpu_samples_per_second=speed,
        )

    def table(self, config: RainbowConfig, spec: "EnvSpec", capacity: int) -> "ReplaySettings":
        from replay.prioritized import ReplaySettings

        return ReplaySettings(
            capacity,
            spec.obs.stack,
            config.n_step,
            config.gamma,
            alpha=config.priority_alpha if config.prioritized else 0,
            actor_priorities=config.actor_priorities,
        )

    def policy(self, config: RainbowConfig, spec: "EnvSpec", seat: "Seat") -> "Policy":
        from learners.rainbow.policy import RainbowPolicy

        return RainbowPolicy(config, spec, seat)

    def learner(
        self, config: RainbowConfig, spec: "EnvSpec", compute: "Compute", seed: int
    ) -> Learner:
        from learners.rainbow.learner import RainbowLearner

        return RainbowLearner(config, spec, compute, seed)
