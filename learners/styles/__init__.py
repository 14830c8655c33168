"""Stylized offline RL (SORL): several ways to play, from demonstrations with no labels.

Read config, network, loss, learner and policy, in that order.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from learners.algorithm import DatasetNeeds, Learner, Screen
from learners.styles.config import PRESETS, StylesConfig
from learners.teacher import TEACHER_FRAMES

if TYPE_CHECKING:
    from actors.interfaces import EnvSpec, Policy, Seat
    from learners.compute import Compute
    from replay.table import Source


class Styles:
    """Imports wait until they are needed: the driver never loads torch."""

    config_type = StylesConfig
    presets = PRESETS

    def needs(self, config: StylesConfig, spec: "EnvSpec") -> DatasetNeeds:
        config.check_against(spec)
        return DatasetNeeds(config.batch_steps, config.cpu_speed(spec.obs))

    def table(self, config: StylesConfig, spec: "EnvSpec", capacity: int) -> "Source":
        from replay.groups import GroupTable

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

    def policy(self, config: StylesConfig, spec: "EnvSpec", seat: "Seat") -> "Policy":
        from learners.styles.policy import StylesPolicy

        return StylesPolicy(config, spec, seat)

    def learner(
        self, config: StylesConfig, spec: "EnvSpec", compute: "Compute", seed: int
    ) -> Learner:
        from learners.styles.learner import StylesLearner

        return StylesLearner(config, spec, compute, seed)

    def demonstrate(self, config: StylesConfig, dataset: Path, screen: Screen) -> None:
        from learners.styles.scripts import record

        record(config, dataset, screen)
