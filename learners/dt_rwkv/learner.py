"""DT-RWKV's learner takes one gradient step on each batch of windows."""

import math
from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from playfield.kernels.capture import recomputed
from playfield.kernels.native import kernel_for
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.learner import Batch, Learner, Metrics
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.dt_rwkv.config import DecisionConfig
from playfield.learners.dt_rwkv.network import DecisionNetwork

Loss = Callable[[DecisionConfig, Tensor, Batch], Tensor]
_CPU_STEPS = 1024  # a CPU takes a batch in pieces of this many: the reference's would need 13 GB
_LOSS, _ACCURACY, _TOP_LOGIT = range(3)  # the order of `_terms`


class DecisionLearner(Learner[DecisionConfig, DecisionNetwork]):
    """This learner also keeps the range of returns seen in training, which play is clipped to."""

    def __init__(
        self, config: DecisionConfig, network: DecisionNetwork, context: LearnerContext, loss: Loss
    ) -> None:
        super().__init__(config, network, context)
        self.optimizer = Optimizer(network, config, context)
        self._loss = loss
        self._dropout = context.generator()
        kernel_for(network.position.device)  # built now, and not on the run's clock

    @override
    def calibrate(self, batch: Batch) -> None:
        obs = self._obs(batch)[batch["mask"].flatten()]
        self.network.encoder.calibrate(obs, self.context.parallel)
        self.network.return_range.zero_()  # which after `init_from` is another dataset's

    @override
    def update(self, batch: Batch, progress: float) -> Metrics:
        config = self.config
        self._widen_return_range(batch)
        steps = self.context.parallel.share_of(batch["mask"].sum())
        totals = []

        def loss_of(piece: Batch) -> Tensor:
            terms = self._terms(piece, self._dropout) / steps
            totals.append(terms.detach())
            return terms[_LOSS] + config.logit_penalty * terms[_TOP_LOGIT]

        warmup = min(1, (self.updates + 1) / max(config.warmup_updates, 1))
        lr = recomputed(config.lr_at, progress) * warmup
        self.optimizer.step(map(loss_of, self._pieces(batch)), lr)
        loss, accuracy, _ = torch.stack(totals).sum(0)
        return {"loss": loss, "accuracy": accuracy, "learning_rate": lr}

    @override
    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        sums = np.zeros(3)
        steps = 0
        for piece in chain.from_iterable(map(self._pieces, batches)):
            sums += self._terms(piece, None).numpy(force=True)
            steps += int(piece["mask"].sum())
        if steps == 0:
            return {}
        return {"loss": float(sums[_LOSS] / steps), "accuracy": float(sums[_ACCURACY] / steps)}

    def logits(self, batch: Batch, dropout: torch.Generator | None = None) -> Tensor:
        """Return the logits (B, T, A) of a batch's actions."""
        with self.context.autocast():
            seen = self.network.see(self._obs(batch)).unflatten(0, batch["mask"].shape)
            return self.network.window_logits(
                batch["return_to_go"], seen, batch["action"], batch["timestep"], dropout
            )

    def _widen_return_range(self, batch: Batch) -> None:
        """Take in the batch's returns, but for those of the agent's own windows, which were asked
        for and not achieved."""
        achieved = batch["return_to_go"]
        if not self.config.offline:
            achieved = achieved * ~batch["own"]
        seen = torch.cat([achieved.flatten(), self.network.return_range])
        low, minus_high = self.context.parallel.least(torch.stack([seen.min(), -seen.max()]))
        self.network.return_range.copy_(torch.stack([low, -minus_high]))

    def _pieces(self, batch: Batch) -> list[Batch]:
        if self.context.device.type != "cpu":
            return [batch]
        count = min(math.ceil(batch["mask"].numel() / _CPU_STEPS), len(batch["mask"]))
        columns = [column.tensor_split(count) for column in batch.values()]
        return [dict(zip(batch, piece, strict=True)) for piece in zip(*columns, strict=True)]

    def _obs(self, batch: Batch) -> Tensor:
        """Return (B * T, stack, bytes). Frames are stacked on the device, so each is sent once."""
        stack = self.context.spec.obs.stack
        return batch["frames"].unfold(1, stack, 1).transpose(2, 3).flatten(0, 1)

    def _terms(self, batch: Batch, dropout: torch.Generator | None) -> Tensor:
        """Return the loss, the right guesses and the top logit's square, summed over the steps."""
        logits = self.logits(batch, dropout)
        top, guess = logits.max(2)
        losses = self._loss(self.config, logits, batch)
        is_right = guess == batch["action"]
        terms = torch.stack([losses, is_right, top.square()])
        return (terms * batch["mask"]).flatten(1).sum(1)
