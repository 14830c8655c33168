"""The first stage fits the mixture, and the second leans each head towards its better actions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from playfield.actors.interfaces import Weights
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.learner import Batch, Learner, Metrics
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.styles import held_out, loss
from playfield.learners.styles.advantage import TeacherAdvantages
from playfield.learners.styles.augment import Augmenter
from playfield.learners.styles.config import StylesConfig
from playfield.learners.styles.network import Stages, StyleNetwork

Loss = Callable[[StylesConfig, Tensor, Tensor, Tensor | None], Tensor]
_SHARE_UPDATES = 20  # a head's share of the groups is a mean over about this many
_FAVOUR_RATE = 0.5  # nats for each step of a group, in each update, at a shortfall of 1


class StylesLearner(Learner[StylesConfig, Stages]):
    """This learner trains both stages. A teacher, if the run has one, is `context.prepared`."""

    def __init__(
        self, config: StylesConfig, network: Stages, context: LearnerContext, loss: Loss
    ) -> None:
        super().__init__(config, network, context)
        self.optimizer = Optimizer(network, config, context, weight_decay=config.weight_decay)
        self.shares = torch.full((config.heads,), 1 / config.heads, device=context.device)
        self.favour = torch.zeros_like(self.shares)  # a bias on each head's assignment logit
        self._loss = loss
        self._parallel = context.parallel
        self._augment = Augmenter(config, context.spec, context.generator())
        self._teacher = TeacherAdvantages(context.prepared, context) if context.prepared else None
        if network.stage.item() == 2:  # after `init_from`, go on from the stage that played
            network.first.load_state_dict(network.second.state_dict())
        self._enter_stage(1)

    @override
    def load_state_dict(self, state: Weights) -> None:
        super().load_state_dict(state)
        self._enter_stage(int(self.network.stage))

    @override
    def calibrate(self, batch: Batch) -> None:
        first = self.network.first
        first.encoder.calibrate(first.see(self._seen(batch["obs"])), self._parallel)

    @override
    def update(self, batch: Batch, progress: float) -> Metrics:
        config = self.config
        # The driver's figure is that of a whole call, and a short run may be a single one.
        if config.steps:
            progress = max(progress, self.updates / config.steps)
        split = config.first_stage_share
        if self._stage == 1 and split <= progress and split < 1:
            self.network.second.load_state_dict(self.network.first.state_dict())
            self._enter_stage(2)
        if self._stage == 1:
            stage_progress = progress / split
            terms = self._fit_mixture(batch)
        else:
            stage_progress = (progress - split) / (1 - split)
            terms = self._fit_weighted(batch)
        lr = config.lr_at(min(stage_progress, 1))

        steps = self._parallel.share_of(batch["mask"].sum())  # once, since learners exchange it
        means = {name: (term * batch["mask"]).sum() / steps for name, term in terms.items()}
        self.optimizer.step(means["loss"] + config.value_weight * means.get("value_loss", 0), lr)
        metrics: Metrics = {name: mean.detach() for name, mean in means.items()}
        metrics |= {f"share_{head}": share for head, share in enumerate(self.shares)}
        return metrics | {"stage": self._stage, "learning_rate": lr}

    def _enter_stage(self, stage: int) -> None:
        self._stage = stage
        self.network.stage.fill_(stage)
        # Several learners would otherwise ask each other about the gradients that none has.
        self.network.first.requires_grad_(stage == 1)
        self.network.second.requires_grad_(stage == 2)
        if stage == 2:
            self.network.first.eval()

    def _fit_mixture(self, batch: Batch) -> Batch:
        log_p, values = self._likelihoods(self.network.first, batch, augmented=True)
        log_z = self._assign(log_p, batch["mask"])
        terms = {"loss": self._loss(self.config, log_p, log_z, None)}
        if self._teacher is None and self.config.first_stage_share < 1:
            terms["value_loss"] = self._own_advantages(batch, values, log_z.exp()).square()
        return terms

    def _fit_weighted(self, batch: Batch) -> Batch:
        config = self.config
        mask = batch["mask"]
        with torch.no_grad():
            log_p, values = self._likelihoods(self.network.first, batch)
            log_z = self._assign(log_p, mask)
            if self._teacher:
                advantage = self._teacher.advantages(batch)
            else:
                advantage = self._own_advantages(batch, values, log_z.exp())
            if config.normalize_advantages:
                powers = torch.stack([advantage, advantage.square()])
                mean, square = self._parallel.average(powers, mask)
                std = (square - mean.square()).clamp(min=1e-12).sqrt()
                advantage = advantage / std
            weights = loss.step_weights(advantage / config.advantage_temperature, mask)
        log_p, _ = self._likelihoods(self.network.second, batch, augmented=True)
        return {"loss": self._loss(config, log_p, log_z, weights)}

    def _assign(self, log_p: Tensor, mask: Tensor) -> Tensor:
        """Return the log of each group's style vector (G, K).

        A head that wins no group would never learn to. So its assignment logit gets a bias, its
        `favour`, while it has less than its least share.
        """
        config = self.config
        log_z = (loss.evidence(log_p, mask, config.posterior) + self.favour).log_softmax(1)
        shares = log_z.exp().mean(0).nan_to_num(1 / config.heads)  # fp16 may have overflowed
        self.shares = self.shares.lerp(self._parallel.mean(shares), 1 / _SHARE_UPDATES)
        step_size = _FAVOUR_RATE * (config.group_steps if config.posterior == "product" else 1)
        shortfall = config.least_share / config.heads - self.shares
        self.favour = (self.favour + step_size * shortfall).clamp(min=0)
        return log_z

    def _own_advantages(self, batch: Batch, values: Tensor, z: Tensor) -> Tensor:
        """Return the advantages (G, S) under each style's own value function. The gradient flows
        through `values` alone."""
        assert self.config.return_unit, "not fitted to a dataset"
        with torch.no_grad():
            _, next_values = self._forward(self.network.first, self._seen(batch["next_obs"]), batch)
        now = (values * z[:, None]).sum(2)
        later = (next_values * z[:, None]).sum(2)
        rewards = batch["rewards"] / self.config.return_unit
        target = loss.n_step_return(
            rewards, batch["reach"], batch["not_terminated"], later, self.config.gamma
        )
        return target - now

    def _seen(self, obs: Tensor) -> Tensor:
        """Return what the player saw when choosing each action, as (G * S, stack, bytes)."""
        end = obs.shape[2] - self.config.action_delay_steps
        return obs.flatten(0, 1)[:, end - self.context.spec.obs.stack : end]

    def _forward(self, network: StyleNetwork, obs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        with self.context.autocast():
            log_probs, values = network(obs)
        return log_probs.unflatten(0, batch["mask"].shape), values.unflatten(0, batch["mask"].shape)

    def _likelihoods(
        self, network: StyleNetwork, batch: Batch, augmented: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return each head's log-probability of the action and its value, both (G, S, K)."""
        obs = self._seen(batch["obs"])
        action = batch["action"].flatten()
        if augmented and self.config.augments:
            obs, action = self._augment(obs, action)
        log_probs, values = self._forward(network, obs, batch)
        return loss.taken(log_probs, action.view_as(batch["mask"])), values

    @override
    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        networks = (self.network.first, self.network.second)[: self._stage]

        def log_probs_by_stage(batch: Batch) -> list[Tensor]:
            obs = self._seen(batch["obs"])
            return [self._forward(network, obs, batch)[0] for network in networks]

        return held_out.figures((batch, log_probs_by_stage(batch)) for batch in batches)

    @override
    def label(self, batch: Batch) -> dict[str, Any]:
        """Return the mean style vector of one episode's groups, and its likeliest style."""
        log_p, _ = self._likelihoods(self.network.first, batch)
        z = loss.evidence(log_p, batch["mask"], self.config.posterior).softmax(1).mean(0)
        shares = {f"z_{head}": round(share, 4) for head, share in enumerate(z.tolist())}
        return {"style": int(z.argmax()), **shares}
