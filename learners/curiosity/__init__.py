"""A recurrent model predicts a game's variables, and a controller is paid for surprising it.

Read config, network, learner and policy, in that order. The controller learns as `a2c` does.
"""

from typing import TYPE_CHECKING

from typing_extensions import override

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.learners.a2c import queue_of
from playfield.learners.core.algorithm import Algorithm
from playfield.learners.core.limiters import OfflineLimiter, PolicyLagLimiter, RecordingLimiter
from playfield.learners.core.phase import Cost, Phase
from playfield.learners.curiosity.config import PRESETS, CuriosityConfig, variable_names
from playfield.replay.datasets.tables.streams import StreamTable
from playfield.replay.table import HELD_OUT_STEPS

if TYPE_CHECKING:
    from torch import Tensor

    from playfield.actors.policy import PolicyContext
    from playfield.learners.a2c.loss import Targets
    from playfield.learners.core.device import LearnerContext
    from playfield.learners.curiosity.learner import CuriosityLearner
    from playfield.learners.curiosity.network import CuriosityNetwork
    from playfield.learners.curiosity.policy import CuriosityPolicy

_CONTROLLER_SAMPLES_PER_SECOND = 40_000  # it has no convolutions


class Curiosity(Algorithm[CuriosityConfig]):
    """Curiosity goes in rounds: it collects episodes, then fits its model and its controller.

    Its methods import torch only when they are called, since the driver and the shards need none.
    """

    Config = CuriosityConfig
    presets = PRESETS

    def loss(
        self, config: CuriosityConfig, log_probs: "Tensor", values: "Tensor", targets: "Targets"
    ) -> "dict[str, Tensor]":
        """Return the controller's loss, as `A2C.loss` does."""
        from playfield.learners.a2c.loss import actor_critic_terms

        return actor_critic_terms(config, log_probs, values, targets)

    @override
    def phases(self, config: CuriosityConfig, spec: EnvSpec) -> list[Phase]:
        variable_names(spec)  # refuses an env with none before workers start
        speed = config.cpu_speed(spec.obs)
        held_out_steps = min(HELD_OUT_STEPS, int(60 * speed) + 1)
        streams = StreamTable(config.selection, config.streams, config.window_steps, held_out_steps)
        model_cost = Cost(
            samples_per_update=config.streams * config.window_steps, samples_per_second=speed
        )
        queue = queue_of(config)
        controller_cost = Cost(
            config.passes, config.passes * config.batch_steps, _CONTROLLER_SAMPLES_PER_SECOND
        )
        return [
            Phase(
                "collect",
                None,
                RecordingLimiter(),
                length=config.collect_episodes,
                in_first_round=not config.dataset,
            ),
            Phase("model", streams, OfflineLimiter(), model_cost, config.model_updates),
            Phase(
                "controller",
                queue,
                PolicyLagLimiter(queue),
                controller_cost,
                config.controller_steps,
            ),
        ]

    @override
    def network(self, config: CuriosityConfig, spec: EnvSpec) -> "CuriosityNetwork":
        from playfield.learners.curiosity.network import CuriosityNetwork

        return CuriosityNetwork(config, spec)

    @override
    def policy(
        self, config: CuriosityConfig, network: "CuriosityNetwork", context: "PolicyContext"
    ) -> "CuriosityPolicy":
        from playfield.learners.curiosity.policy import CuriosityPolicy

        return CuriosityPolicy(config, network, context)

    @override
    def learner(
        self, config: CuriosityConfig, network: "CuriosityNetwork", context: "LearnerContext"
    ) -> "CuriosityLearner":
        from playfield.learners.curiosity.learner import CuriosityLearner

        return CuriosityLearner(config, network, context, self.loss)

    @override
    def load_statistics(self, network: "CuriosityNetwork", state: Weights) -> None:
        from playfield.learners.core.weights import under

        network.controller.load_statistics(under(state, "controller/"))
