"""Stylized offline RL (SORL) learns several ways to play, from demonstrations with no labels.

Read config, network, loss, learner and policy, in that order.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import override

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core.algorithm import Algorithm, Console, Prepared, SavedRun
from playfield.learners.core.limiters import OfflineLimiter
from playfield.learners.core.phase import Cost, Phase
from playfield.learners.styles.config import PRESETS, StylesConfig
from playfield.learners.styles.teacher import TEACHER_FRAMES, load_teacher
from playfield.replay.datasets.tables.groups import GroupTable

if TYPE_CHECKING:
    from torch import Tensor

    from playfield.actors.policy import PolicyContext
    from playfield.learners.core.device import LearnerContext
    from playfield.learners.styles.learner import StylesLearner
    from playfield.learners.styles.network import Stages
    from playfield.learners.styles.policy import StylesPolicy


class Styles(Algorithm[StylesConfig]):
    """Styles fits a mixture of policies to a dataset, and leans each towards its better actions.

    Its methods import torch only when they are called, since the driver and the shards need none.
    """

    Config = StylesConfig
    presets = PRESETS

    def loss(
        self, config: StylesConfig, log_p: "Tensor", log_z: "Tensor", weights: "Tensor | None"
    ) -> "Tensor":
        """Return each step's loss (G, S), from each head's log-probability of the action (G, S, K)
        and the log of each group's style vector (G, K). The second stage has `weights` (G, S)."""
        from playfield.learners.styles.loss import mixture_loss, weighted_loss

        if weights is None:
            return mixture_loss(log_p, log_z)
        return weighted_loss(log_p, log_z.exp(), weights)

    @override
    def phases(self, config: StylesConfig, spec: EnvSpec) -> list[Phase]:
        config.check_against(spec)
        depth = spec.obs.stack + config.action_delay_steps
        if config.teacher:
            depth = max(depth, TEACHER_FRAMES)
        groups = GroupTable(
            config.selection, config.group_steps, config.groups_per_update, depth, config.horizon
        )
        cost = Cost(
            samples_per_update=config.batch_steps, samples_per_second=config.cpu_speed(spec.obs)
        )
        return [Phase("train", groups, OfflineLimiter(), cost)]

    @override
    def network(self, config: StylesConfig, spec: EnvSpec) -> "Stages":
        from playfield.learners.styles.network import Stages

        return Stages(config, spec)

    @override
    def policy(
        self, config: StylesConfig, network: "Stages", context: "PolicyContext"
    ) -> "StylesPolicy":
        from playfield.learners.styles.policy import StylesPolicy

        return StylesPolicy(config, network, context)

    @override
    def learner(
        self, config: StylesConfig, network: "Stages", context: "LearnerContext"
    ) -> "StylesLearner":
        from playfield.learners.styles.learner import StylesLearner

        return StylesLearner(config, network, context, self.loss)

    @override
    def prepare(
        self, config: StylesConfig, spec: EnvSpec, open_run: Callable[[str], SavedRun]
    ) -> Prepared:
        if not config.teacher:
            return Prepared()
        run = open_run(config.teacher)
        teacher = load_teacher(run, config, spec)
        valued_by = f"Actions are valued by a run of {run.config.algo} on {run.config.env}"
        return Prepared(teacher, (valued_by, *run.remarks))

    @override
    def make_dataset(self, config: StylesConfig, path: Path, console: Console) -> None:
        from playfield.learners.styles.scripts import record

        record(config, path, console)
