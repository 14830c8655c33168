"""One update of either stage: fit the mixture, then lean each head towards its better actions."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.learners.core.device import Device, seeded
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.core.weights import to_arrays, to_tensors
from playfield.learners.styles import held_out, loss
from playfield.learners.styles.advantage import TeacherAdvantages
from playfield.learners.styles.augment import Augmenter
from playfield.learners.styles.config import StylesConfig
from playfield.learners.styles.network import Stages, StyleNetwork
from playfield.learners.styles.teacher import Teacher

Batch = dict[str, Tensor]
_SHARE_UPDATES = 20  # a head's share of the groups is a mean over about this many
_FAVOUR_RATE = 0.5  # nats for each step of a group, in each update, at a shortfall of 1


class StylesLearner:
    def __init__(self, config: StylesConfig, spec: EnvSpec, compute: Device, seed: int) -> None:
        self._config, self._spec, self._compute, self._parallel = (
            config,
            spec,
            compute,
            compute.parallel,
        )
        with seeded(seed):
            self.network = Stages(config, spec).to(compute.device)
        self._optimizer = Optimizer(self.network, config, compute, weight_decay=config.weight_decay)
        self._augment = Augmenter(config, spec, compute.generator(seed))
        self._advisor: TeacherAdvantages | None = None
        self._shares = torch.full((config.heads,), 1 / config.heads, device=compute.device)
        self._favour = torch.zeros_like(self._shares)
        self._updates, self._stage = 0, 1

    def consult(self, teacher: Teacher) -> None:
        self._advisor = TeacherAdvantages(teacher, self._spec, self._compute)

    def update(self, batch: Batch, progress: float) -> tuple[Batch, None]:
        config, first = self._config, self.network.first
        if self._updates == 0:
            first.encoder.calibrate(first.see(self._seen(batch["obs"])), self._parallel)
        # The driver's figure is that of a whole call, and a short run may be a single one.
        progress = max(progress, self._updates / (config.steps or torch.inf))
        self._updates += 1
        share = config.first_stage_share
        if self._stage == 1 and share <= progress and share < 1:
            self.network.second.load_state_dict(first.state_dict())
            self._stage = 2
            self.network.stage.fill_(2)
        of_stage = progress / share if self._stage == 1 else (progress - share) / (1 - share)
        lr = config.lr_at(min(of_stage, 1))

        terms = self._fit_mixture(batch) if self._stage == 1 else self._fit_weighted(batch)
        steps = self._parallel.share_of(batch["mask"].sum())  # once, since learners exchange it
        means = {name: (term * batch["mask"]).sum() / steps for name, term in terms.items()}
        self._optimizer.step([means["loss"] + config.value_weight * means.get("value_loss", 0)], lr)
        metrics = {name: mean.detach() for name, mean in means.items()}
        metrics |= {f"share_{head}": share for head, share in enumerate(self._shares)}
        return metrics | {
            "stage": torch.tensor(float(self._stage)),
            "learning_rate": torch.tensor(lr),
        }, None

    def _fit_mixture(self, batch: Batch) -> Batch:
        log_p, values = self._likelihoods(self.network.first, batch, augmented=True)
        log_z = self._assign(log_p, batch["mask"])
        terms = {"loss": loss.mixture_loss(log_p, log_z)}
        if self._advisor is None and self._config.first_stage_share < 1:
            terms["value_loss"] = self._own_advantages(batch, values, log_z.exp()).square()
        return terms

    def _fit_weighted(self, batch: Batch) -> Batch:
        config, mask = self._config, batch["mask"]
        with torch.no_grad():
            log_p, values = self._likelihoods(self.network.first, batch)
            z = self._assign(log_p, mask).exp()
            if self._advisor:
                advantage = self._advisor.advantages(batch)
            else:
                advantage = self._own_advantages(batch, values, z)
            if config.normalize_advantages:
                powers = torch.stack([advantage, advantage.square()])
                mean, square = self._parallel.average(powers, mask)
                advantage = advantage / (square - mean.square()).clamp(min=1e-12).sqrt()
            weights = loss.step_weights(advantage / config.advantage_temperature, mask)
        log_p, _ = self._likelihoods(self.network.second, batch, augmented=True)
        return {"loss": loss.weighted_loss(log_p, z, weights)}

    def _assign(self, log_p: Tensor, mask: Tensor) -> Tensor:
        """The log of each group's style vector. A head that wins no group would never learn to, so
        one that falls short gains favour until it has its least share."""
        config = self._config
        log_z = (loss.evidence(log_p, mask, config.posterior) + self._favour).log_softmax(1)
        self._shares = self._shares.lerp(
            self._parallel.mean(log_z.exp().mean(0)), 1 / _SHARE_UPDATES
        )
        rate = _FAVOUR_RATE * (config.group_steps if config.posterior == "product" else 1)
        shortfall = config.least_share / config.heads - self._shares
        self._favour = (self._favour + rate * shortfall).clamp(min=0)
        return log_z

    def _own_advantages(self, batch: Batch, values: Tensor, z: Tensor) -> Tensor:
        """Under each style's own value function. The gradient flows through `values` alone."""
        assert self._config.return_unit, "not fitted to a dataset"
        with torch.no_grad():
            _, later = self._forward(self.network.first, self._seen(batch["later"]), batch)
        now, later = ((each * z[:, None]).sum(2) for each in (values, later))
        rewards = batch["rewards"] / self._config.return_unit
        ahead = batch["reach"], batch["not_terminated"], later
        return loss.n_step_return(rewards, *ahead, self._config.gamma) - now

    def _seen(self, obs: Tensor) -> Tensor:
        """(G * S, stack, bytes): what the player saw when choosing each action."""
        end = obs.shape[2] - self._config.action_delay_steps
        return obs.flatten(0, 1)[:, end - self._spec.obs.stack : end]

    def _forward(self, network: StyleNetwork, obs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        with self._compute.autocast():
            log_probs, values = network(obs, self._compute.dtype)
        return log_probs.unflatten(0, batch["mask"].shape), values.unflatten(0, batch["mask"].shape)

    def _likelihoods(
        self, network: StyleNetwork, batch: Batch, augmented: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Each head's log-probability of the action and its value, both (G, S, K)."""
        obs, action = self._seen(batch["obs"]), batch["action"].flatten()
        if augmented and self._config.augments:
            obs, action = self._augment(obs, action)
        log_probs, values = self._forward(network, obs, batch)
        return loss.taken(log_probs, action.view_as(batch["mask"])), values

    @torch.no_grad()
    def assess(self, batches: Iterable[Batch]) -> dict[str, float]:
        networks = (self.network.first, self.network.second)[: self._stage]
        return held_out.figures(
            (batch, [self._forward(each, self._seen(batch["obs"]), batch)[0] for each in networks])
            for batch in batches
        )

    @torch.no_grad()
    def label(self, batch: Batch) -> dict[str, Any]:
        """The mean style vector of one episode's groups, and its largest part."""
        log_p, _ = self._likelihoods(self.network.first, batch)
        z = loss.evidence(log_p, batch["mask"], self._config.posterior).softmax(1).mean(0)
        return {"style": int(z.argmax())} | {
            f"z_{k}": round(x, 4) for k, x in enumerate(z.tolist())
        }

    def weights(self) -> Weights:
        return to_arrays(self.network.state_dict())

    def state(self) -> Weights:
        own = to_arrays({"shares": self._shares, "favour": self._favour})
        return self._optimizer.state() | own | {"updates": np.array(self._updates)}

    def restore(self, weights: Weights, state: Weights) -> None:
        self.network.load_state_dict(to_tensors(weights))
        self._optimizer.restore(state)
        self._shares.copy_(torch.tensor(state["shares"]))
        self._favour.copy_(torch.tensor(state["favour"]))
        self._updates, self._stage = int(state["updates"]), int(weights["stage"])
