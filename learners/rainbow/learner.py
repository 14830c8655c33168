"""One Rainbow update, and the state that carries from one to the next."""

import copy

import numpy as np
import torch
from torch import Tensor

from actors.interfaces import EnvSpec, Weights
from learners.compute import Compute, seeded, to_arrays, to_tensors
from learners.rainbow import loss
from learners.rainbow.config import RainbowConfig
from learners.rainbow.network import QNetwork, make_support, q_values


class RainbowLearner:
    def __init__(self, config: RainbowConfig, spec: EnvSpec, compute: Compute, seed: int) -> None:
        self._config = config
        self._compute = compute
        with seeded(seed):
            self.online = QNetwork(config, spec).to(compute.device)
        # Held in the low precision, the target net is cast once per sync and not once per update.
        self.target = copy.deepcopy(self.online).to(compute.dtype).requires_grad_(False)
        support = make_support(config, spec)
        self._support = None if support is None else support.to(compute.device)
        self._optimizer = torch.optim.Adam(
            self.online.parameters(), config.learning_rate, eps=config.adam_epsilon, fused=True
        )
        self._scaler = torch.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        self._noise = torch.Generator(compute.device).manual_seed(seed + 1)
        self._updates = 0

    def update(self, batch: dict[str, Tensor], progress: float) -> tuple[dict[str, Tensor], Tensor]:
        config = self._config
        if self._updates == 0:
            self.online.tower.calibrate(batch["obs_t"])
        if self._updates % config.target_sync_updates == 0:
            self.target.load_state_dict(self.online.state_dict())
        self._updates += 1
        decay = max(0.0, 2 * progress - 1) * (1 - config.final_rate_fraction)
        rate = self._optimizer.param_groups[0]["lr"] = config.learning_rate * (1 - decay)
        beta = config.priority_beta + progress * (config.final_priority_beta - config.priority_beta)

        losses, priorities, q_t = self.losses(batch)
        if config.prioritized:
            losses = losses * loss.importance_weights(batch["probability"], beta)
        mean_loss = losses.mean()
        self._optimizer.zero_grad()
        self._scaler.scale(mean_loss).backward()
        if config.max_grad_norm is not None:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self.online.parameters(), config.max_grad_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        metrics = {
            "loss": mean_loss.detach(),
            "priority": priorities.mean(),
            "q": q_t.mean(),
            "learning_rate": torch.tensor(rate),
            "beta": torch.tensor(beta),
        }
        return metrics, priorities

    def losses(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: its unweighted loss, its new priority, and Q(obs_t, action)."""
        prepare, dtype, support = self.online.tower.prepare, self._compute.dtype, self._support
        with self._compute.autocast():
            # This pass goes first: autocast reuses its casts, which must carry gradients.
            out_t = self.online(prepare(batch["obs_t"], dtype), self._noise)
            with torch.no_grad():
                inputs_tpn = prepare(batch["obs_tpn"], dtype)
                noise = self._noise if self._config.noisy_targets else None
                out_tpn = self.target(inputs_tpn, noise)
                chooser = self.online(inputs_tpn, noise) if self._config.double else out_tpn
        out_t = _pick(out_t, batch["action"])
        out_tpn = _pick(out_tpn, q_values(chooser, support).argmax(1))
        returns, discount = batch["returns"], batch["discount"]
        if support is None:
            losses, priorities = loss.huber_loss(out_t[:, 0], out_tpn[:, 0], returns, discount)
        else:
            losses, priorities = loss.categorical_loss(out_t, out_tpn, returns, discount, support)
        return losses, priorities, q_values(out_t.detach(), support)

    def weights(self) -> Weights:
        return to_arrays(self.online.state_dict())

    def state(self) -> Weights:
        state = to_arrays(self.target.state_dict(), "target/")
        for name, parameter in self.online.named_parameters():
            state |= to_arrays(self._optimizer.state.get(parameter, {}), f"adam/{name}/")
        return state | {"updates": np.array(self._updates)}

    def restore(self, weights: Weights, state: Weights) -> None:
        self.online.load_state_dict(to_tensors(weights))
        self.target.load_state_dict(to_tensors(state, "target/"))
        for name, parameter in self.online.named_parameters():
            # Fused Adam reads raw memory, so each moment must be laid out as its parameter is.
            self._optimizer.state[parameter] = {
                key: torch.empty_like(parameter).copy_(saved)
                if saved.ndim
                else saved.to(parameter.device)
                for key, saved in to_tensors(state, f"adam/{name}/").items()
            }
        self._updates = int(state["updates"])


def _pick(outputs: Tensor, actions: Tensor) -> Tensor:
    """From (B, A, atoms) and (B,) to (B, atoms)."""
    return outputs.gather(1, actions[:, None, None].expand(-1, 1, outputs.shape[2])).squeeze(1)
