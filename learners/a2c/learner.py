"""An A2C update takes targets from the newest weights, and then one gradient step or several."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from playfield.kernels.capture import varying
from playfield.learners.a2c.config import A2CConfig
from playfield.learners.a2c.loss import Targets, vtrace_advantages
from playfield.learners.a2c.network import ActorCritic
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.learner import Batch, Learner, Metrics
from playfield.learners.core.optimizer import Optimizer

Loss = Callable[[Any, Tensor, Tensor, Targets], dict[str, Tensor]]
_SCALE_UPDATES = 100  # the scale of returns is a mean over about this many


class A2CLearner(Learner[A2CConfig, ActorCritic]):
    """This learner trains on fresh rollouts. With several passes or minibatches, it is PPO."""

    def __init__(
        self,
        config: A2CConfig,
        network: ActorCritic,
        context: LearnerContext,
        loss: Loss,
        **adam: Any,
    ) -> None:
        super().__init__(config, network, context)
        self.optimizer = Optimizer(network, config, context, **adam)
        self.mean = network.return_mean
        self.variance = network.return_variance
        self._loss = loss
        self._parallel = context.parallel
        self._shuffle = context.generator()

    @override
    def calibrate(self, batch: Batch) -> None:
        self.network.encoder.calibrate(batch["obs"][:-1].flatten(0, 1), self._parallel)

    @override
    def update(self, batch: Batch, progress: float) -> Metrics:
        config = self.config
        obs = batch["obs"][:-1].flatten(0, 1)
        size = config.minibatch_size // self._parallel.size if config.minibatch_size else len(obs)
        in_one_step = config.passes == 1 and size >= len(obs)
        with torch.no_grad():
            _, last_values = self._forward(batch["obs"][-1])
        # A single gradient step needs no second forward pass.
        with torch.set_grad_enabled(in_one_step):
            log_probs, values = self._forward(obs)
        targets, metrics = self.targets(batch, log_probs.detach(), values.detach(), last_values)

        lr = config.lr_at(progress)
        if in_one_step:
            steps = [self._step(log_probs, values, targets, lr)]
        else:
            steps = []
            for _ in range(config.passes):
                order = torch.randperm(len(obs), generator=self._shuffle, device=obs.device)
                for rows in order.tensor_split(math.ceil(len(obs) / size)):
                    outputs = self._forward(obs.index_select(0, rows))
                    part = Targets(*(column.take(rows) for column in targets))
                    steps.append(self._step(*outputs, part, lr))
        if config.normalize_returns:
            self._rescale(targets)
        for name in steps[0]:
            metrics[name] = torch.stack([step[name] for step in steps]).mean()
        return {**metrics, "learning_rate": lr, "return_scale": self.network.return_scale}

    def targets(
        self, batch: Batch, log_probs: Tensor, values: Tensor, last_values: Tensor
    ) -> tuple[Targets, dict[str, Tensor]]:
        """Return the targets of a batch's T * N steps, and metrics about them."""
        config = self.config
        parallel = self._parallel
        mask = batch["mask"]
        action = batch["action"].flatten()
        log_prob = log_probs.gather(1, action[:, None]).view_as(mask)
        log_rho = log_prob - batch["log_prob"]
        # Without lag the actor had these very weights, and any difference is rounding.
        rhos = log_rho.clamp(max=0).exp() * mask if config.max_lag_updates else mask.float()
        scale = self.network.return_scale
        raw_values = torch.cat([values, last_values]).view(-1, mask.shape[1]) * scale + self.mean
        advantage = vtrace_advantages(
            raw_values, batch["reward"], batch["discount"], rhos, config.gae_lambda
        )
        advantage = advantage.flatten() / scale
        value_target = values + advantage
        flat_mask = mask.flatten()
        if config.normalize_advantages:
            advantage = self._normalized(advantage, flat_mask, correction=0)
        logged = torch.stack([raw_values[:-1], log_rho.abs()]).flatten(1)
        value, gap = parallel.share(logged, flat_mask)
        metrics = {"value": value, "log_ratio_to_actor": gap}
        return Targets(action, log_prob.flatten(), advantage, value_target, flat_mask), metrics

    def _normalized(self, advantage: Tensor, mask: Tensor, correction: int) -> Tensor:
        """`correction` is taken off the count of steps in the variance, as in `torch.std`."""
        parallel = self._parallel
        centred = advantage - parallel.average(advantage, mask)
        variance = parallel.average(centred.square(), mask)
        if correction:
            count = parallel.total(mask.sum().float())
            variance = variance * count / (count - correction).clamp(min=1)
        return centred / (variance.sqrt() + 1e-8)

    def _forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        with self.context.autocast():
            return self.network.heads(obs)

    def _step(
        self, log_probs: Tensor, values: Tensor, targets: Targets, lr: float
    ) -> dict[str, Tensor]:
        if self.config.normalize_minibatches:
            advantage = self._normalized(targets.advantage, targets.mask, correction=1)
            targets = targets._replace(advantage=advantage)
        terms = self._loss(self.config, log_probs, values, targets)
        has_loss = isinstance(terms, dict) and "loss" in terms
        if not has_loss:
            raise ValueError("A2C's loss() should return a dict with each step's `loss` (B,)")
        for name, term in terms.items():
            if (shape := tuple(getattr(term, "shape", ()))) != values.shape:
                raise ValueError(
                    f"A2C's loss() should return each step's `{name}` (B,), not {shape}"
                )
        stacked = self._parallel.share(torch.stack(list(terms.values())), targets.mask)
        self.optimizer.step(stacked[list(terms).index("loss")], lr)
        return dict(zip(terms, stacked.detach(), strict=True))

    @torch.no_grad()
    def _rescale(self, targets: Targets) -> None:
        """Follow the size of the returns, and change the value head so that its predictions keep
        their meaning (van Hasselt et al. 2016)."""
        old_mean = self.mean.clone()
        old_scale = self.network.return_scale
        # What has overflowed in fp16 must not reach the running figures.
        returns = targets.value.nan_to_num(0, 0, 0) * old_scale + old_mean
        share = varying(1 / min(self.updates + 1, _SCALE_UPDATES))
        self.mean.lerp_(self._parallel.average(returns, targets.mask), share)
        variance = self._parallel.average((returns - self.mean).square(), targets.mask)
        self.variance.lerp_(variance, share)
        head = self.network.value
        scale = self.network.return_scale
        head.weight.mul_(old_scale / scale)
        head.bias.copy_((head.bias * old_scale + old_mean - self.mean) / scale)
