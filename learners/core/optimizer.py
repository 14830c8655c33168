"""The algorithms share this gradient step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from playfield.learners.core.config.sections import OptimizerConfig
from playfield.learners.core.device import LearnerContext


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
        self._max_norm = config.max_grad_norm
        self._parallel = context.parallel
        self._scaler = torch.GradScaler(context.device.type, enabled=context.precision == "fp16")
        self._unclipped_norm: Tensor | None = None

    def step(self, loss: Tensor | Iterable[Tensor], lr: float) -> None:
        """Take one step down the loss. A parameter that it does not reach is left as it is.

        Several losses are summed. Each is differentiated before the next is asked for.
        """
        optimizer = self.torch_optimizer
        optimizer.param_groups[0]["lr"] = lr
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

    @torch.no_grad()
    def norms(self) -> dict[str, Tensor]:
        """Return the norm of the weights, and that of the last gradient before it was clipped."""
        weights = list(self.parameters.values())
        gradient = self._unclipped_norm
        if gradient is None:
            gradient = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        return {"gradient_norm": gradient, "weight_norm": nn.utils.get_total_norm(weights)}
