"""The gradient step that the algorithms share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from playfield.actors.interfaces import Weights
from playfield.learners.core.config.sections import NetworkConfig
from playfield.learners.core.device import Device
from playfield.learners.core.weights import to_arrays, to_tensors


class Optimizer:
    """Fused Adam, with the gradient's norm clipped, and loss scaling in fp16."""

    def __init__(
        self, network: nn.Module, config: NetworkConfig, compute: Device, **options: Any
    ) -> None:
        """`options` are Adam's. A parameter that a loss does not reach is left as it is."""
        self._config, self._parallel = config, compute.parallel
        self._parameters = dict(network.named_parameters())
        self._adam = torch.optim.Adam(
            self._parameters.values(),
            config.learning_rate,
            eps=config.adam_epsilon,
            fused=True,
            **options,
        )
        self._scaler = torch.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        self._unclipped: Tensor | None = None

    def step(self, losses: Iterable[Tensor], lr: float) -> None:
        """Descend their sum. Each is differentiated before the next is asked for."""
        self._adam.param_groups[0]["lr"] = lr
        self._adam.zero_grad()
        for loss in losses:
            self._scaler.scale(loss).backward()
        self._parallel.average_gradients(self._parameters.values())
        if (max_norm := self._config.max_grad_norm) is not None:
            self._scaler.unscale_(self._adam)
            self._unclipped = nn.utils.clip_grad_norm_(self._parameters.values(), max_norm)
        self._scaler.step(self._adam)
        self._scaler.update()

    @torch.no_grad()
    def norms(self) -> dict[str, Tensor]:
        """Of the weights, and of the last gradient before it was clipped."""
        weights, gradient = list(self._parameters.values()), self._unclipped
        if gradient is None:
            gradient = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        return {"gradient_norm": gradient, "weight_norm": nn.utils.get_total_norm(weights)}

    def state(self) -> Weights:
        state: Weights = {}
        for name, parameter in self._parameters.items():
            state |= to_arrays(self._adam.state.get(parameter, {}), f"adam/{name}/")
        return state

    def restore(self, state: Weights) -> None:
        for name, parameter in self._parameters.items():
            # Fused Adam reads raw memory, so each moment must be laid out as its parameter is.
            self._adam.state[parameter] = {
                key: torch.empty_like(parameter).copy_(saved)
                if saved.ndim
                else saved.to(parameter.device)
                for key, saved in to_tensors(state, f"adam/{name}/").items()
            }
