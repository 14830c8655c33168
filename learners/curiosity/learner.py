"""An update trains the state model or the controller, as the phase asks."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from typing_extensions import override

from playfield.learners.a2c.learner import A2CLearner, Loss
from playfield.learners.core.config.sections import OptimizerConfig
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.learner import Batch, Learner, Metrics
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.curiosity import held_out
from playfield.learners.curiosity.config import CuriosityConfig, variable_names
from playfield.learners.curiosity.network import (
    CHANGES,
    LAYERS,
    CuriosityNetwork,
    as_obs,
    changes,
    surprise,
)

_RETURN_UPDATES = 20  # the intrinsic return is a mean over about this many


class CuriosityLearner(Learner[CuriosityConfig, CuriosityNetwork]):
    """This learner trains its own `model`. The network holds a frozen copy, made when the
    controller's phase begins, so any checkpoint has the model that its controller was fitted to."""

    def __init__(
        self,
        config: CuriosityConfig,
        network: CuriosityNetwork,
        context: LearnerContext,
        loss: Loss,
    ) -> None:
        super().__init__(config, network, context)
        self.model = copy.deepcopy(network.model).requires_grad_(True)
        network.model.eval()
        self._model_steps = OptimizerConfig(
            learning_rate=config.model_learning_rate,
            final_rate_fraction=config.final_rate_fraction,
            rate_decay_start=config.rate_decay_start,
            adam_epsilon=config.adam_epsilon,
            max_grad_norm=1,
        )
        self.optimizer = Optimizer(
            self.model,
            self._model_steps,
            context,
            weight_decay=config.model_weight_decay,
            amsgrad=config.amsgrad,
        )
        self.controller = A2CLearner(
            config, network.controller, context, loss, amsgrad=config.amsgrad
        )
        self._names = variable_names(context.spec)
        self.tallies = {
            "changes": torch.zeros(len(self._names), len(CHANGES), device=context.device),
            "paid": torch.zeros(2, device=context.device),  # intrinsic rewards, and episodes' ends
        }
        self._state: Tensor | None = None  # streams start anew with each phase, so it is not saved
        self._phase = "model"

    @override
    def begin_phase(self, name: str) -> None:
        self._phase = name
        if name == "controller":
            self.network.model.load_state_dict(self.model.state_dict())

    @override
    def calibrate(self, batch: Batch) -> None:
        self.model.encoder.calibrate(batch["obs"].flatten(0, 1), self.context.parallel)

    @override
    def update(self, batch: Batch, progress: float) -> Metrics:
        if self._phase == "model":
            return self._fit_model(batch, progress)
        return self._fit_controller(batch, progress)

    def _fit_model(self, batch: Batch, progress: float) -> Metrics:
        parallel = self.context.parallel
        mask = batch["mask"]
        counts = held_out.counts(self._happened(batch), mask)
        self.tallies["changes"] += parallel.total(counts)
        if self.updates == 0:
            self.model.expect(self.tallies["changes"])
        log_probs, happened, self._state = self._predict(batch, self._state)
        loss = parallel.share(surprise(log_probs, happened), mask)
        self.optimizer.step(loss, self._model_steps.lr_at(progress))
        norms = {f"model_{name}": norm for name, norm in self.optimizer.norms().items()}
        return {"loss": loss.detach(), "model_loss": loss.detach(), **norms}

    def _predict(self, batch: Batch, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the predictions (T, N, V, 3), what happened (T, N, V), and the next state."""
        obs = batch["obs"]
        action = batch["action"]
        features = self.model.see(obs[:-1].flatten(0, 1), self.context.dtype)
        if state is None:
            state = features.new_zeros(obs.shape[1], LAYERS, 2, self.config.lstm_units)
        features = features.unflatten(0, action.shape)
        log_probs, after = self.model(features, action, batch["is_first"], state)
        return log_probs, self._happened(batch), after.detach().nan_to_num()  # as fp16 may need

    def _happened(self, batch: Batch) -> Tensor:
        variables = self.model.variables(batch["obs"])
        return changes(variables[:-1], variables[1:])

    def _fit_controller(self, batch: Batch, progress: float) -> Metrics:
        """Run one update of the controller, which is paid for the model's surprise.

        The actors had the same frozen model, so what they saw and predicted comes with the batch.
        Only the row after their last is worked out here.
        """
        config = self.config
        surprises = surprise(batch["prediction"], self._happened(batch))
        intrinsic = config.curiosity_weight * surprises * batch["mask"]
        features = self.network.model.see(batch["obs"][-1], self.context.dtype)
        hidden = batch["hidden"][-1] if config.memory else torch.zeros_like(batch["hidden"][-1])
        last_inputs = torch.cat([features, hidden], 1)
        obs = as_obs(torch.cat([batch["inputs"], last_inputs[None]]))
        reward = intrinsic + config.game_reward_weight * batch["reward"]
        metrics = self.controller.learn(batch | {"obs": obs, "reward": reward}, progress)
        metrics |= self._tally(intrinsic, batch["mask"])
        norms = self.controller.optimizer.norms()
        return metrics | {f"controller_{name}": norm for name, norm in norms.items()}

    def _tally(self, intrinsic: Tensor, mask: Tensor) -> Metrics:
        """Count a batch's intrinsic rewards, and return their mean by step and by episode."""
        ends = torch.where(mask.any(), (~mask).sum(), 0)  # a lost rollout is masked throughout
        sums = self.context.parallel.total(torch.stack([intrinsic.sum(), ends, mask.sum()]))
        reward, _, steps = sums
        recent_reward, recent_ends = self.tallies["paid"].lerp_(sums[:2], 1 / _RETURN_UPDATES)
        return {
            "intrinsic_reward": reward / steps.clamp(min=1),
            "intrinsic_return": torch.where(recent_ends > 0, recent_reward / recent_ends, 0),
        }

    @override
    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        if self.updates == 0:
            return {}
        state = None
        steps = []
        for batch in batches:
            log_probs, happened, state = self._predict(batch, state)
            steps.append((log_probs[batch["mask"]], happened[batch["mask"]]))
        if not steps:
            return {}
        log_probs, happened = map(torch.cat, zip(*steps, strict=True))
        return held_out.figures(log_probs, happened, self.tallies["changes"], self._names)
