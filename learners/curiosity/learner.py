"""One update of the state model or of the controller, as the phase asks."""

import copy
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.learners.a2c.learner import A2CLearner
from playfield.learners.core.device import Device, seeded
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.core.weights import to_arrays, to_tensors, under
from playfield.learners.curiosity import held_out
from playfield.learners.curiosity.config import CuriosityConfig, variable_names
from playfield.learners.curiosity.network import (
    CHANGES,
    LAYERS,
    StateModel,
    as_obs,
    changes,
    controller_of,
    surprise,
)

Batch = dict[str, Tensor]
_RETURN_UPDATES = 20  # the intrinsic return is a mean over about this many


class CuriosityLearner:
    """Actors get a frozen copy of the state model, made when the controller's phase begins. So a
    checkpoint from any moment has the model that its controller was fitted to."""

    def __init__(self, config: CuriosityConfig, spec: EnvSpec, compute: Device, seed: int) -> None:
        self._config, self._compute, self._names = config, compute, variable_names(spec)
        with seeded(seed):
            self.model = StateModel(config, spec).to(compute.device)
        self.frozen = copy.deepcopy(self.model).requires_grad_(False)
        self._optimizer = Optimizer(
            self.model,
            config.model_copy(update={"max_grad_norm": 1}),
            compute,
            weight_decay=config.model_weight_decay,
            amsgrad=config.amsgrad,
        )
        plain, seen = controller_of(config, spec)
        self.controller = A2CLearner(plain, seen, compute, seed, amsgrad=config.amsgrad)
        self._tallies = {
            "changes": torch.zeros(len(self._names), len(CHANGES), device=compute.device),
            "paid": torch.zeros(2, device=compute.device),  # intrinsic rewards, and episodes' ends
        }
        self._state: Tensor | None = None  # streams start anew with each phase, so it is not saved
        self._phase, self._updates = "model", 0

    def begin(self, phase: str) -> None:
        self._phase = phase
        if phase == "controller":
            self.frozen.load_state_dict(self.model.state_dict())

    def update(self, batch: Batch, progress: float) -> tuple[Batch, None]:
        fit = self._fit_model if self._phase == "model" else self._fit_controller
        return fit(batch, progress), None

    def _fit_model(self, batch: Batch, progress: float) -> Batch:
        config, parallel, mask = self._config, self._compute.parallel, batch["mask"]
        counts = held_out.counts(self._happened(batch), mask)
        self._tallies["changes"] += parallel.total(counts)
        if self._updates == 0:
            self.model.encoder.calibrate(batch["obs"].flatten(0, 1), parallel)
            self.model.expect(self._tallies["changes"])
        self._updates += 1
        log_probs, happened, self._state = self._predict(batch, self._state)
        loss = parallel.share(surprise(log_probs, happened), mask)
        lr = config.model_learning_rate * config.lr_at(progress) / config.learning_rate
        self._optimizer.step([loss], lr)
        norms = {f"model_{name}": norm for name, norm in self._optimizer.norms().items()}
        return {"loss": loss.detach(), "model_loss": loss.detach()} | norms

    def _predict(self, batch: Batch, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The predictions (T, N, V, 3), what happened (T, N, V), and the state to go on from."""
        obs, action = batch["obs"], batch["action"]
        features = self.model.see(obs[:-1].flatten(0, 1), self._compute.dtype)
        if state is None:
            state = features.new_zeros(obs.shape[1], LAYERS, 2, self._config.lstm_units)
        features = features.unflatten(0, action.shape)
        log_probs, after = self.model(features, action, batch["first"], state)
        return log_probs, self._happened(batch), after.detach()

    def _happened(self, batch: Batch) -> Tensor:
        variables = self.model.variables(batch["obs"])
        return changes(variables[:-1], variables[1:])

    def _fit_controller(self, batch: Batch, progress: float) -> Batch:
        """The actors had the same frozen model, so what they saw and foresaw comes with the batch.
        Only the row after their last is worked out here."""
        config, mask = self._config, batch["mask"]
        paid = surprise(batch["prediction"], self._happened(batch))
        paid = config.curiosity_weight * paid * mask
        features = self.frozen.see(batch["obs"][-1], self._compute.dtype)
        last = torch.cat([features, batch["hidden"][-1] * config.memory], 1)
        metrics, _ = self.controller.update(
            batch
            | {
                "obs": as_obs(torch.cat([batch["inputs"], last[None]])),
                "reward": paid + config.game_reward_weight * batch["reward"],
            },
            progress,
        )
        sums = self._compute.parallel.total(
            torch.stack([paid.sum(), (~mask).sum() * mask.any(), mask.sum()])
        )
        total, ends = self._tallies["paid"].lerp_(sums[:2], 1 / _RETURN_UPDATES)
        metrics["intrinsic_reward"] = sums[0] / sums[2].clamp(min=1)
        metrics["intrinsic_return"] = torch.where(ends > 0, total / ends, 0)
        norms = self.controller.optimizer.norms()
        return metrics | {f"controller_{name}": norm for name, norm in norms.items()}

    @torch.no_grad()
    def assess(self, batches: Iterable[Batch]) -> dict[str, float]:
        state, steps = None, []
        for batch in batches if self._updates else ():
            log_probs, happened, state = self._predict(batch, state)
            steps.append((log_probs[batch["mask"]], happened[batch["mask"]]))
        if not steps:
            return {}
        log_probs, happened = map(torch.cat, zip(*steps, strict=True))
        return held_out.figures(log_probs, happened, self._tallies["changes"], self._names)

    def weights(self) -> Weights:
        return to_arrays(self.frozen.state_dict(), "model.") | to_arrays(
            self.controller.network.state_dict(), "controller."
        )

    def state(self) -> Weights:
        state = to_arrays(self.model.state_dict(), "model/") | to_arrays(self._tallies, "tallies/")
        state |= {f"controller/{name}": each for name, each in self.controller.state().items()}
        return state | self._optimizer.state() | {"updates": np.array(self._updates)}

    def restore(self, weights: Weights, state: Weights) -> None:
        self.frozen.load_state_dict(to_tensors(weights, "model."))
        self.model.load_state_dict(to_tensors(state, "model/"))
        self.controller.restore(under(weights, "controller."), under(state, "controller/"))
        self._optimizer.restore(state)
        for name, saved in to_tensors(state, "tallies/").items():
            self._tallies[name].copy_(saved)
        self._updates = int(state["updates"])
