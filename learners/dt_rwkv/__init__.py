"""This is a Decision Transformer (Chen et al. 2021) on RWKV-4 blocks (Peng et al. 2023).

Read config, network, learner and policy, in that order. Fine-tuning adds table and relabelling.
"""

from typing import TYPE_CHECKING, Any

from typing_extensions import override

from playfield.actors.envs.interfaces import EnvSpec
from playfield.learners.core.algorithm import Algorithm
from playfield.learners.core.limiters import OfflineLimiter, ReplayRatioLimiter
from playfield.learners.core.phase import Cost, Phase
from playfield.learners.dt_rwkv.config import PRESETS, DecisionConfig
from playfield.learners.dt_rwkv.relabelling import Relabelling
from playfield.learners.dt_rwkv.table import FinetuneTable
from playfield.replay.datasets.tables.window_table import WindowTable

if TYPE_CHECKING:
    from torch import Tensor

    from playfield.actors.policy import PolicyContext
    from playfield.learners.core.device import LearnerContext
    from playfield.learners.dt_rwkv.learner import DecisionLearner
    from playfield.learners.dt_rwkv.network import DecisionNetwork
    from playfield.learners.dt_rwkv.policy import DecisionPolicy


class DecisionRwkv(Algorithm[DecisionConfig]):
    """DT-RWKV imitates a dataset's actions, given the return that is still to come.

    Its methods import torch only when they are called, since the driver and the shards need none.
    """

    Config = DecisionConfig
    presets = PRESETS

    def loss(
        self, config: DecisionConfig, logits: "Tensor", batch: "dict[str, Tensor]"
    ) -> "Tensor":
        """Return each step's loss (B, T), from its `logits` (B, T, A)."""
        from playfield.learners.dt_rwkv.loss import imitation_loss

        return imitation_loss(config, logits, batch)

    @override
    def phases(self, config: DecisionConfig, spec: EnvSpec) -> list[Phase]:
        windows = WindowTable(
            config.selection, config.batch_size, config.window_steps, stacked=False
        )
        steps = config.batch_size * config.window_steps
        cost = Cost(config.replay_ratio, steps, config.cpu_speed(spec.obs))
        if config.offline:
            return [Phase("train", windows, OfflineLimiter(), cost)]
        assert config.target_return is not None, "not fitted to a dataset"
        relabelling = Relabelling(config.target_return, config.gamma, config.relabelled_share)
        replay = FinetuneTable(
            config.capacity, windows, spec.obs.stack, config.online_share, relabelling
        )
        # The dataset fills the batches until the first episodes end, so there is no warm-up.
        limiter = ReplayRatioLimiter(replay, config.replay_ratio, warmup_steps=0)
        return [Phase("finetune", replay, limiter, cost)]

    @override
    def network(self, config: DecisionConfig, spec: EnvSpec) -> "DecisionNetwork":
        from playfield.learners.dt_rwkv.network import DecisionNetwork

        return DecisionNetwork(config, spec)

    @override
    def policy(
        self, config: DecisionConfig, network: "DecisionNetwork", context: "PolicyContext"
    ) -> "DecisionPolicy":
        from playfield.learners.dt_rwkv.policy import DecisionPolicy

        return DecisionPolicy(config, network, context)

    @override
    def learner(
        self, config: DecisionConfig, network: "DecisionNetwork", context: "LearnerContext"
    ) -> "DecisionLearner":
        from playfield.learners.dt_rwkv.learner import DecisionLearner

        return DecisionLearner(config, network, context, self.loss)

    @override
    def source_run(self, config: DecisionConfig) -> dict[str, Any]:
        steps = {"steps": config.source_steps} if config.source_steps else {}
        return {"algo": "rainbow", "preset": "quick", **steps}
