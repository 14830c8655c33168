"""A recurrent model of a game's variables, and a controller that is paid for surprising it.

Read config, network, learner and policy, in that order. The controller learns as `a2c` does.
"""

from typing import TYPE_CHECKING

from playfield.learners.core.algorithm import Learner, Phase, RoundsNeeds
from playfield.learners.curiosity.config import PRESETS, CuriosityConfig, variable_names

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.actors.interfaces import ActorContext, Policy
    from playfield.learners.core.device import Device
    from playfield.replay.table import Table


class Curiosity:
    """Imports wait until they are needed: the driver and the queue never load torch."""

    config_type = CuriosityConfig
    presets = PRESETS

    def needs(self, config: CuriosityConfig, spec: "EnvSpec") -> RoundsNeeds:
        variable_names(spec)  # refuses an env with none before workers start
        return RoundsNeeds(
            rollout_steps=config.rollout_steps,
            rollouts_per_update=config.rollouts_per_update,
            max_lag_updates=config.max_lag_updates,
            replay_ratio=config.passes,
            cpu_samples_per_second=40_000,  # the controller has no convolutions
            phases=(
                Phase("collect", "episodes", config.collect_episodes),
                Phase("model", "updates", config.model_updates),
                Phase("controller", "env_steps", config.controller_steps),
            ),
            first=1 if config.dataset else 0,
            update_seconds=config.streams * config.window_steps / config.cpu_speed(spec.obs),
        )

    def table(self, config: CuriosityConfig, spec: "EnvSpec", capacity: int) -> "Table":
        from playfield.replay.datasets.tables.streams import StreamTable
        from playfield.replay.table import HELD_OUT_STEPS

        return StreamTable(
            config.rollout_steps,
            config.rollouts_per_update,
            config.selection,
            spec.obs.stack,
            config.streams // config.learners,
            config.window_steps,
            min(HELD_OUT_STEPS, int(60 * config.cpu_speed(spec.obs)) + 1),
        )

    def policy(self, config: CuriosityConfig, spec: "EnvSpec", context: "ActorContext") -> "Policy":
        from playfield.learners.curiosity.policy import CuriosityPolicy

        return CuriosityPolicy(config, spec, context)

    def learner(
        self, config: CuriosityConfig, spec: "EnvSpec", compute: "Device", seed: int
    ) -> Learner:
        from playfield.learners.curiosity.learner import CuriosityLearner

        return CuriosityLearner(config, spec, compute, seed)
