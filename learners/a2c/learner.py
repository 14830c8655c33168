"""One A2C update: targets from the newest weights, then one gradient step or several."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.learners.a2c import loss
from playfield.learners.a2c.config import A2CConfig
from playfield.learners.a2c.network import ActorCritic
from playfield.learners.core.device import Device, seeded
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.core.weights import to_arrays, to_tensors

_SCALE_UPDATES = 100  # the scale of returns is a mean over about this many


class Targets(NamedTuple):
    """Each is (T * N,). Advantages and returns are in the value head's units."""

    action: Tensor
    log_prob: Tensor  # at the start of the update
    advantage: Tensor
    returns: Tensor
    mask: Tensor


class A2CLearner:
    def __init__(
        self, config: A2CConfig, spec: EnvSpec, compute: Device, seed: int, **adam: Any
    ) -> None:
        self._config, self._compute, self._parallel = config, compute, compute.parallel
        with seeded(seed):
            self.network = ActorCritic(config, spec).to(compute.device)
        self.optimizer = Optimizer(self.network, config, compute, **adam)
        self._shuffle = compute.generator(seed)
        # Of the returns. The value head predicts in units of `_scale`, around `_mean`.
        self._mean = torch.zeros((), device=compute.device)
        self._variance = torch.zeros((), device=compute.device)
        self._updates = 0

    def update(self, batch: dict[str, Tensor], progress: float) -> tuple[dict[str, Tensor], None]:
        config = self._config
        obs, last_obs = batch["obs"][:-1].flatten(0, 1), batch["obs"][-1]
        if self._updates == 0:
            self.network.encoder.calibrate(obs, self._parallel)
        self._updates += 1
        size = (config.minibatch_size or 0) // self._parallel.size or len(obs)
        in_one_step = config.passes == 1 and size >= len(obs)
        with torch.no_grad():
            _, last_values = self._forward(last_obs)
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
                for rows in order.tensor_split(-(-len(obs) // size)):
                    outputs = self._forward(obs.index_select(0, rows))
                    part = Targets(*(column.take(rows) for column in targets))
                    steps.append(self._step(*outputs, part, lr))
        if config.normalize_returns:
            self._rescale(targets)
        metrics |= {name: torch.stack([step[name] for step in steps]).mean() for name in steps[0]}
        return metrics | {"learning_rate": torch.tensor(lr), "return_scale": self._scale}, None

    def _forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.network.encoder.prepare(obs, self._compute.dtype)
        with self._compute.autocast():
            outputs: tuple[Tensor, Tensor] = self.network(inputs)
        return outputs

    def values(self, obs: Tensor) -> Tensor:
        return self._forward(obs)[1] * self._scale + self._mean

    def targets(
        self, batch: dict[str, Tensor], log_probs: Tensor, values: Tensor, last_values: Tensor
    ) -> tuple[Targets, dict[str, Tensor]]:
        config, mask, action = self._config, batch["mask"], batch["action"].flatten()
        log_prob = log_probs.gather(1, action[:, None]).view_as(mask)
        log_rho = log_prob - batch["log_prob"]
        # Without lag the actor had these very weights, and any difference is rounding.
        rhos = log_rho.clamp(max=0).exp() * mask if config.max_lag_updates else mask.float()
        raw = torch.cat([values, last_values]).view(-1, mask.shape[1]) * self._scale + self._mean
        discounts = config.gamma * ~batch["terminated"]
        advantage = loss.advantages(raw, batch["reward"], discounts, rhos, config.gae_lambda)
        advantage = advantage.flatten() / self._scale
        returns, mask = values + advantage, mask.flatten()
        if config.normalize_advantages:
            advantage = advantage - self._parallel.average(advantage, mask)
            advantage = advantage / (self._parallel.average(advantage.square(), mask).sqrt() + 1e-8)
        value, gap = self._parallel.share(torch.stack([raw[:-1], log_rho.abs()]).flatten(1), mask)
        metrics = {"value": value, "log_ratio_to_actor": gap}
        return Targets(action, log_prob.flatten(), advantage, returns, mask), metrics

    def _step(
        self, log_probs: Tensor, values: Tensor, targets: Targets, lr: float
    ) -> dict[str, Tensor]:
        config = self._config
        log_prob = log_probs.gather(1, targets.action[:, None])[:, 0]
        policy = loss.policy_loss(log_prob, targets.log_prob, targets.advantage, config.clip_ratio)
        terms = torch.stack([policy, (values - targets.returns).square(), loss.entropy(log_probs)])
        policy, value, entropy = self._parallel.share(terms, targets.mask)
        total = policy + config.value_weight * value - config.entropy_weight * entropy
        self.optimizer.step([total], lr)
        metrics = {"loss": total, "policy_loss": policy, "value_loss": value, "entropy": entropy}
        return {name: each.detach() for name, each in metrics.items()}

    @property
    def _scale(self) -> Tensor:
        """At least 1, so that noise is never blown up."""
        return self._variance.sqrt().clamp(min=1)

    @torch.no_grad()
    def _rescale(self, targets: Targets) -> None:
        """Follow the size of the returns, and change the value head so that its predictions keep
        their meaning (van Hasselt et al. 2016)."""
        mean, scale, head = self._mean.clone(), self._scale, self.network.value
        returns, share = targets.returns * scale + mean, 1 / min(self._updates, _SCALE_UPDATES)
        self._mean.lerp_(self._parallel.average(returns, targets.mask), share)
        self._variance.lerp_(
            self._parallel.average((returns - self._mean).square(), targets.mask), share
        )
        head.weight.mul_(scale / self._scale)
        head.bias.copy_((head.bias * scale + mean - self._mean) / self._scale)

    def weights(self) -> Weights:
        return to_arrays(self.network.state_dict())

    def state(self) -> Weights:
        own = to_arrays({"mean": self._mean, "variance": self._variance})
        return self.optimizer.state() | own | {"updates": np.array(self._updates)}

    def restore(self, weights: Weights, state: Weights) -> None:
        self.network.load_state_dict(to_tensors(weights))
        self.optimizer.restore(state)
        self._mean.fill_(float(state["mean"]))
        self._variance.fill_(float(state["variance"]))
        self._updates = int(state["updates"])
