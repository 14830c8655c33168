"""The algorithms share this gradient step."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from playfield.actors.interfaces import Weights
from playfield.kernels.capture import varying
from playfield.learners.core.config.sections import OptimizerConfig
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.divergence import GROWTH_UPDATES
from playfield.learners.core.weights import load_optimizer, optimizer_arrays, under

# A checkpoint's names for the loss scale's state, which no parameter can have, and torch's names.
_SCALE_KEYS = {".loss_scale": "scale", ".updates_at_loss_scale": "_growth_tracker"}


class Optimizer:
    """This wraps a torch optimizer with what a run needs around it: it averages the gradients of
    several learners, clips their norm, and scales the loss in fp16."""

    def __init__(
        self,
        network: nn.Module,
        config: OptimizerConfig,
        context: LearnerContext,
        kind: Callable[..., torch.optim.Optimizer] | None = None,
        **options: Any,
    ) -> None:
        """By default it is fused Adam. `kind` may be another class, and `options` go to either."""
        self.parameters = dict(network.named_parameters())
        if kind is None:
            kind = torch.optim.Adam
            options = {"eps": config.adam_epsilon, "fused": True} | options
        self.torch_optimizer = kind(self.parameters.values(), config.learning_rate, **options)
        self._base_lr = config.learning_rate
        self._max_norm = config.max_grad_norm
        self._parallel = context.parallel
        self._scaler = torch.GradScaler(
            context.device.type, growth_interval=GROWTH_UPDATES, enabled=context.precision == "fp16"
        )
        self._unclipped_norm: Tensor | None = None

    def step(self, loss: Tensor | Iterable[Tensor], lr: float) -> None:
        """Take one step down the loss. A parameter that it does not reach is left as it is.

        Several losses are summed. Each is differentiated before the next is asked for.
        """
        optimizer = self.torch_optimizer
        optimizer.param_groups[0]["lr"] = varying(lr)
        optimizer.zero_grad()
        losses = [loss] if isinstance(loss, Tensor) else loss
        for each in losses:
            self._scaler.scale(each).backward()
        self._parallel.average_gradients(self.parameters.values())
        if self._max_norm is not None:
            self._scaler.unscale_(optimizer)
            self._unclipped_norm = nn.utils.clip_grad_norm_(
                self.parameters.values(), self._max_norm
            )
        self._scaler.step(optimizer)
        self._scaler.update()
        optimizer.param_groups[0]["lr"] = self._base_lr  # so that a step leaves no trace in Python

    def save(self, prefix: str) -> Weights:
        """Return a copy of the optimizer's state, which in fp16 has the loss scale too."""
        arrays = optimizer_arrays(self.torch_optimizer, self.parameters, prefix)
        if scaling := self._scaler.state_dict():
            arrays |= {prefix + ours: np.array(scaling[key]) for ours, key in _SCALE_KEYS.items()}
        return arrays

    def load(self, arrays: Weights, prefix: str) -> None:
        """Go on from what `save` returned, which may have been in another precision."""
        own = under(arrays, prefix)
        load_optimizer(self.torch_optimizer, self.parameters, own)
        saved = {key: own[ours].item() for ours, key in _SCALE_KEYS.items() if ours in own}
        self._scaler.load_state_dict(self._scaler.state_dict() | saved)

    @torch.no_grad()
    def norms(self) -> dict[str, Tensor]:
        """Return the norm of the weights, and that of the last gradient before it was clipped."""
        weights = list(self.parameters.values())
        gradient = self._unclipped_norm
        if gradient is None:
            gradient = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        return {"gradient_norm": gradient, "weight_norm": nn.utils.get_total_norm(weights)}
