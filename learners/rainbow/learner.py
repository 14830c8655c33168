"""One Rainbow update, and the state that carries from one to the next."""

import copy

import numpy as np
import torch
from torch import Tensor

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.learners.core.device import Device, cast_parameters, seeded
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.core.weights import to_arrays, to_tensors
from playfield.learners.rainbow import loss
from playfield.learners.rainbow.config import RainbowConfig
from playfield.learners.rainbow.network import QNetwork, make_support, q_values
from playfield.learners.rainbow.unit import UnitTracker


class RainbowLearner:
    def __init__(self, config: RainbowConfig, spec: EnvSpec, compute: Device, seed: int) -> None:
        self._config = config
        self._compute = compute
        with seeded(seed):
            self.online = QNetwork(config, spec).to(compute.device)
        # Held in the low precision, the target net is cast once per sync and not once per update.
        self.target = cast_parameters(copy.deepcopy(self.online), compute.dtype)
        self.target.requires_grad_(False)
        support = make_support(config, spec)
        self._support = None if support is None else support.to(compute.device)
        self._adapts_unit = config.adapts_unit(spec.clip_rewards)
        _, highest = config.value_range(spec.clip_rewards)
        self._tracker = UnitTracker(highest, compute.device, compute.parallel)
        self._optimizer = Optimizer(self.online, config, compute)
        self._noise = compute.generator(seed)
        self._updates = 0

    def update(self, batch: dict[str, Tensor], progress: float) -> tuple[dict[str, Tensor], Tensor]:
        config = self._config
        if self._updates == 0:
            self.online.encoder.calibrate(batch["obs_t"], self._compute.parallel)
        if self._updates % config.target_sync_updates == 0:
            self.target.load_state_dict(self.online.state_dict())
        lr, beta = self._rate(progress), self._beta(progress)
        self._updates += 1

        losses, priorities, q_t = self.losses(batch)
        if config.prioritized:
            least = self._compute.parallel.least(batch["probability"].min())
            losses = losses * loss.importance_weights(batch["probability"], least, beta)
        mean_loss = losses.mean()
        self._optimizer.step([mean_loss], lr)
        metrics = {
            "loss": mean_loss.detach(),
            "kl" if config.distributional else "td_error": priorities.mean(),
            "q": q_t.mean(),
            "learning_rate": torch.tensor(lr),
            "beta": torch.tensor(beta),
        }
        return metrics, priorities

    def _rate(self, progress: float) -> float:
        config = self._config
        if config.rate_decay_per_sync is None:
            return config.lr_at(progress)
        share = config.rate_decay_per_sync ** (self._updates // config.target_sync_updates)
        return config.learning_rate * max(share, config.final_rate_fraction)

    def _beta(self, progress: float) -> float:
        config = self._config
        if config.priority_beta_steps is not None:
            steps = config.warmup_steps + self._updates * config.batch_size / config.replay_ratio
            progress = min(1, steps / config.priority_beta_steps)
        return config.priority_beta + progress * (config.final_priority_beta - config.priority_beta)

    def losses(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: its unweighted loss, its new priority, and Q(obs_t, action)."""
        prepare, dtype, support = self.online.encoder.prepare, self._compute.dtype, self._support
        with self._compute.autocast():
            # This pass goes first: autocast reuses its casts, which must carry gradients.
            out_t = self.online(prepare(batch["obs_t"], dtype), self._noise)
            with torch.no_grad():
                inputs_tpn = prepare(batch["obs_tpn"], dtype)
                noise = self._noise if self._config.noisy_targets else None
                features = self.target.encoder(inputs_tpn)
                chooser = out_tpn = self.target.streams(features, noise)
                if self._config.double:
                    if not self._config.pick_from_target_features:
                        features = self.online.encoder(inputs_tpn)
                    chooser = self.online.streams(features, noise)
        out_t = _pick(out_t, batch["action"])
        out_tpn = _pick(out_tpn, q_values(chooser, support).argmax(1))
        returns, discount = batch["returns"], batch["discount"]
        if self._adapts_unit:
            returns, discount = self._in_units(returns, discount, q_values(out_tpn, support))
        if support is None:
            losses, priorities = loss.huber_loss(out_t[:, 0], out_tpn[:, 0], returns, discount)
        else:
            losses, priorities = loss.categorical_loss(out_t, out_tpn, returns, discount, support)
        if self._config.actor_priorities:  # which are in the units of the rewards
            priorities = priorities * self.online.unit
        return losses, priorities, q_values(out_t.detach(), support) * self.online.unit

    def _in_units(self, returns: Tensor, discount: Tensor, q_tpn: Tensor) -> tuple[Tensor, Tensor]:
        """Fit the online net's unit to the recent targets, and express these targets in it. The
        target net keeps its own unit until the next sync."""
        unit, target_unit = self.online.unit, self.target.unit
        unit.copy_(self._tracker.next_unit(unit, returns, discount, q_tpn * target_unit))
        return returns / unit, discount * (target_unit / unit)

    def values(self, obs: Tensor) -> Tensor:
        """Q (B, A), with the noise off."""
        with self._compute.autocast():
            outputs = self.online(self.online.encoder.prepare(obs, self._compute.dtype))
        return q_values(outputs, self._support) * self.online.unit

    def weights(self) -> Weights:
        return to_arrays(self.online.state_dict())

    def state(self) -> Weights:
        state = to_arrays(self.target.state_dict(), "target/")
        state |= to_arrays(self._tracker.state if self._adapts_unit else {}, "unit/")
        return state | self._optimizer.state() | {"updates": np.array(self._updates)}

    def restore(self, weights: Weights, state: Weights) -> None:
        self.online.load_state_dict(to_tensors(weights))
        self.target.load_state_dict(to_tensors(state, "target/"))
        self._optimizer.restore(state)
        for name, saved in to_tensors(state, "unit/").items():
            self._tracker.state[name].copy_(saved)
        self._updates = int(state["updates"])


def _pick(outputs: Tensor, actions: Tensor) -> Tensor:
    """From (B, A, atoms) and (B,) to (B, atoms)."""
    return outputs.gather(1, actions[:, None, None].expand(-1, 1, outputs.shape[2])).squeeze(1)
