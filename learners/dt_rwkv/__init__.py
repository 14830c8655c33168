"""A Decision Transformer (Chen et al. 2021) on RWKV-4 blocks (Peng et al. 2023).

Read config, rwkv, network, learner and policy, in that order.
"""

import math
from typing import TYPE_CHECKING

from playfield.learners.core.algorithm import DatasetNeeds, Learner, ReplayNeeds
from playfield.learners.dt_rwkv.config import PRESETS, DecisionConfig

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.actors.interfaces import ActorContext, Policy
    from playfield.learners.core.device import Device
    from playfield.replay.table import Table


class DecisionRwkv:
    """Imports wait until they are needed: the driver and the shards never load torch."""

    config_type = DecisionConfig
    presets = PRESETS

    def needs(self, config: DecisionConfig, spec: "EnvSpec") -> DatasetNeeds | ReplayNeeds:
        steps, speed = config.batch_size * config.window_steps, config.cpu_speed(spec.obs)
        if config.offline:
            return DatasetNeeds(steps, speed)
        # The dataset fills the batches until the first games end, so there is no warm-up.
        return ReplayNeeds(0, steps, config.replay_ratio, config.capacity, 1, speed)

    def table(self, config: DecisionConfig, spec: "EnvSpec", capacity: int) -> "Table":
        from playfield.learners.dt_rwkv.relabelling import Relabelling
        from playfield.learners.dt_rwkv.table import WindowTable

        assert config.dataset is not None and config.target_return is not None
        share = config.batch_size // config.learners
        return WindowTable(
            config.dataset,
            config.selection,
            spec.obs,
            config.window_steps,
            share,
            config.publish_every_updates,
            capacity,
            online_windows=math.ceil(config.online_share * share),
            learners=config.learners,
            relabelling=Relabelling(config.target_return, config.gamma, config.relabelled_share),
        )

    def policy(self, config: DecisionConfig, spec: "EnvSpec", context: "ActorContext") -> "Policy":
        from playfield.learners.dt_rwkv.policy import DecisionPolicy

        return DecisionPolicy(config, spec, context)

    def learner(
        self, config: DecisionConfig, spec: "EnvSpec", compute: "Device", seed: int
    ) -> Learner:
        from playfield.learners.dt_rwkv.learner import DecisionLearner

        return DecisionLearner(config, spec, compute, seed)
