"""Rainbow's learner takes one gradient step on each batch of the replay."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from typing_extensions import override

from playfield.learners.core.device import LearnerContext
from playfield.learners.core.learner import Batch, Learner, Metrics
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.nets.precision import cast_parameters
from playfield.learners.rainbow.config import RainbowConfig
from playfield.learners.rainbow.loss import Transitions, expected_values, importance_weights
from playfield.learners.rainbow.network import QNetwork
from playfield.learners.rainbow.unit import UnitTracker

Loss = Callable[[RainbowConfig, Transitions], tuple[Tensor, Tensor]]


class RainbowLearner(Learner[RainbowConfig, QNetwork]):
    """This learner trains the online `network` towards a `target` network, an older copy of it."""

    def __init__(
        self, config: RainbowConfig, network: QNetwork, context: LearnerContext, loss: Loss
    ) -> None:
        super().__init__(config, network, context)
        self.optimizer = Optimizer(
            network, config, context, weight_decay=config.weight_decay, decoupled_weight_decay=True
        )
        self.target = copy.deepcopy(network).requires_grad_(False).eval()
        # Held in the low precision, the target net is cast once per sync and not once per update.
        cast_parameters(self.target, context.dtype)
        self._loss = loss
        self._noise = context.generator()
        self._adapts_unit = config.adapts_unit(context.spec.clip_rewards)
        _, highest = config.value_range(context.spec.clip_rewards)
        self._tracker = UnitTracker(highest, context.device, context.parallel)
        self.unit = self._tracker.state if self._adapts_unit else {}  # which is thereby saved

    @override
    def update(self, batch: Batch, progress: float) -> Metrics:
        config = self.config
        if self.updates % config.target_sync_updates == 0:
            self.target.load_state_dict(self.network.state_dict())
        lr = self._lr(progress)
        beta = self._beta(progress)

        losses, priorities, q_taken = self.losses(batch)
        if config.prioritized:
            least = self.context.parallel.least(batch["probability"].min())
            losses = losses * importance_weights(batch["probability"], least, beta)
        loss = losses.mean()
        self.optimizer.step(loss, lr)
        return {
            "loss": loss.detach(),
            "kl" if config.has_atoms else "td_error": priorities.mean(),
            "q": q_taken.mean(),
            "learning_rate": lr,
            "beta": beta,
            "priorities": priorities,
        }

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's unweighted loss, its new priority, and the value of its action."""
        step = self._transitions(batch)
        if self._adapts_unit:
            step = self._in_units(step)
        result = self._loss(self.config, step)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not is_pair or any(getattr(each, "shape", None) != step.action.shape for each in result):
            raise ValueError("Rainbow's loss() should return (losses, priorities), each (B,)")
        losses, priorities = result
        priorities = priorities.detach()
        if self.config.actor_priorities:  # which are in the units of the rewards
            priorities = priorities * self.network.unit
        with torch.no_grad():
            return losses, priorities, step.q_taken * self.network.unit

    def _transitions(self, batch: Batch) -> Transitions:
        config = self.config
        online = self.network
        target = self.target
        fractions = self._draw_fractions(len(batch["action"]))
        next_fractions = self._draw_fractions(len(batch["action"]))
        with self.context.autocast():
            # This pass goes first: autocast reuses its casts, which must carry gradients.
            logits = online.logits(batch["obs"], self._noise, fractions)
            with torch.no_grad():
                next_obs = online.encoder.prepare(batch["next_obs"])
                noise = self._noise if config.noisy_targets else None
                target_features = target.encoder(next_obs)
                next_logits = target.streams(target_features, noise, next_fractions)
                if not config.double or config.munchausen:  # which weighs all next actions
                    choosing = next_logits
                elif config.pick_from_target_features:
                    choosing = online.streams(target_features, noise)
                else:
                    choosing = online.logits(next_obs, noise)
        return Transitions(
            action=batch["action"],
            reward=batch["reward"],
            discount=batch["discount"],
            all_logits=logits,
            next_all_logits=next_logits,
            next_action=expected_values(choosing, online.support).argmax(1),
            support=online.support,
            fractions=fractions,
        )

    def _draw_fractions(self, rows: int) -> Tensor | None:
        quantiles = self.config.quantiles
        if not quantiles:
            return None
        return torch.rand(rows, quantiles, generator=self._noise, device=self.context.device)

    def _in_units(self, step: Transitions) -> Transitions:
        """Fit the online net's unit to the recent targets, and express these targets in it. The
        target net keeps its own unit until the next sync."""
        unit = self.network.unit
        target_unit = self.target.unit
        next_q = step.next_q * target_unit
        unit.copy_(self._tracker.next_unit(unit, step.reward, step.discount, next_q))
        return step._replace(
            reward=step.reward / unit, discount=step.discount * (target_unit / unit)
        )

    def _lr(self, progress: float) -> float:
        config = self.config
        if config.rate_decay_per_sync is None:
            return config.lr_at(progress)
        share = config.rate_decay_per_sync ** (self.updates // config.target_sync_updates)
        return config.learning_rate * max(share, config.final_rate_fraction)

    def _beta(self, progress: float) -> float:
        config = self.config
        if config.priority_beta_steps is not None:
            steps = config.warmup_steps + self.updates * config.batch_size / config.replay_ratio
            progress = min(1, steps / config.priority_beta_steps)
        return config.priority_beta + progress * (config.final_priority_beta - config.priority_beta)
