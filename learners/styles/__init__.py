"""Stylized offline RL (SORL): several ways to play, from demonstrations with no labels.

Read config, network, loss, learner and policy, in that order.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from playfield.learners.core.algorithm import DatasetNeeds, Learner, Screen
from playfield.learners.styles.config import PRESETS, StylesConfig
from playfield.learners.styles.teacher import TEACHER_FRAMES

if TYPE_CHECKING:
    from playfield.actors.envs.interfaces import EnvSpec
    from playfield.actors.interfaces import ActorContext, Policy
    from playfield.learners.core.device import Device
    from playfield.replay.table import Source


class Styles:
    """Imports wait until they are needed: the driver never loads torch."""

    config_type = StylesConfig
    presets = PRESETS

    def needs(self, config: StylesConfig, spec: "EnvSpec") -> DatasetNeeds:
        config.check_against(spec)
        return DatasetNeeds(config.batch_steps, config.cpu_speed(spec.obs))

    def table(self, config: StylesConfig, spec: "EnvSpec", capacity: int) -> "Source":
        from playfield.replay.datasets.tables.groups import GroupTable

        assert config.dataset is not None
        depth = spec.obs.stack + config.action_delay_steps
        return GroupTable(
            config.dataset,
            config.selection,
            config.group_steps,
            config.groups_per_update // config.learners,
            max(depth, TEACHER_FRAMES) if config.teacher else depth,
            config.horizon,
            config.learners,
        )

    def policy(self, config: StylesConfig, spec: "EnvSpec", context: "ActorContext") -> "Policy":
        from playfield.learners.styles.policy import StylesPolicy

        return StylesPolicy(config, spec, context)

    def learner(
        self, config: StylesConfig, spec: "EnvSpec", compute: "Device", seed: int
    ) -> Learner:
        from playfield.learners.styles.learner import StylesLearner

        return StylesLearner(config, spec, compute, seed)

    def demonstrate(self, config: StylesConfig, dataset: Path, screen: Screen) -> None:
        from playfield.learners.styles.scripts import record

        record(config, dataset, screen)
