"""A learner turns batches into gradient steps, and holds the state between them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from playfield.actors.interfaces import Weights
from playfield.learners.core.config.composed import Config
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.optimizer import Optimizer
from playfield.learners.core.weights import (
    load_optimizer,
    optimizer_arrays,
    to_arrays,
    to_tensors,
    under,
)
from playfield.learners.nets.encoder import Encoder

AnyConfig = TypeVar("AnyConfig", bound=Config)
AnyNetwork = TypeVar("AnyNetwork", bound=nn.Module)
Batch = dict[str, Tensor]
Metrics = dict[str, Tensor | float]


class Learner(Generic[AnyConfig, AnyNetwork]):
    """This is the base of all learners. A subclass defines `update`.

    A checkpoint holds the network, and every attribute that is a module, an optimizer, a tensor,
    an array, a number, another learner, or a dict or list of those. An attribute whose name starts
    with an underscore is left out.
    """

    def __init__(self, config: AnyConfig, network: AnyNetwork, context: LearnerContext) -> None:
        self.config = config
        self.network = network
        self.context = context
        self.updates = 0  # that are finished

    def update(self, batch: Batch, progress: float) -> Metrics:
        """Learn from one batch, at this fraction of the budget.

        Return scalar metrics, with `loss` among them. For a prioritized replay, also return the
        new `priorities` (B,). Leave tensors on the device, since reading one would stall a GPU.
        """
        raise NotImplementedError(f"{type(self).__name__} should define update()")

    def calibrate(self, batch: Batch) -> None:
        """Let the network's encoders learn from the first batch how to centre their inputs."""
        if "obs" in batch:
            for module in self.network.modules():
                if isinstance(module, Encoder):
                    module.calibrate(batch["obs"].flatten(0, -3), self.context.parallel)

    def begin_phase(self, name: str) -> None:
        """Prepare for a phase, if there are several. A resumed run begins its phase again."""

    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Return figures for a dataset's held-out batches, with `loss` among them, or none."""
        return {}

    def label(self, batch: Batch) -> dict[str, Any]:
        """Return what `episodes.csv` should say about the episode that a batch is from."""
        return {}

    def learn(self, batch: Batch, progress: float) -> Metrics:
        """Run one update as the runtime does: calibrate before the first, and count each."""
        if self.updates == 0:
            self.calibrate(batch)
        metrics = self.update(batch, progress)
        self.updates += 1
        return metrics

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put this learner's modules in eval mode for a while, and keep no gradient."""
        roots = [each for each in vars(self).values() if isinstance(each, nn.Module)]
        modes = {module: module.training for root in roots for module in root.modules()}
        for root in roots:
            root.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def weights(self) -> Weights:
        """Return a copy of the network's tensors, which is all that a policy needs."""
        return to_arrays(self.network.state_dict())

    def state_dict(self) -> Weights:
        """Return a copy of all else that the learner needs to go on."""
        state: Weights = {}
        for name, value in self._saved_attributes().items():
            state |= _save(name, value)
        return state

    def load_state_dict(self, state: Weights) -> None:
        """Go on from what `state_dict` returned. The network has its weights already."""
        for name, value in self._saved_attributes().items():
            setattr(self, name, _load(name, value, state, self.context.device))

    def restore(self, weights: Weights, state: Weights) -> None:
        """Go on from a checkpoint."""
        self.network.load_state_dict(to_tensors(weights))
        self.load_state_dict(state)

    def _saved_attributes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not name.startswith("_") and name != "network"
        }


def _save(key: str, value: Any) -> Weights:
    """Return the arrays that stand for one attribute. Anything else, such as a config, has none."""
    if isinstance(value, Tensor):
        return to_arrays({key: value})
    if isinstance(value, int | float | np.ndarray | np.number):
        return {key: np.array(value)}
    if isinstance(value, nn.Module):
        return to_arrays(value.state_dict(), f"{key}/")
    if isinstance(value, Optimizer):
        return optimizer_arrays(value.torch_optimizer, value.parameters, _prefix_of_optimizer(key))
    if isinstance(value, torch.optim.Optimizer):
        return optimizer_arrays(value, _numbered_parameters(value), f"{key}/")
    if isinstance(value, Learner):
        return {f"{key}/{name}": array for name, array in value.state_dict().items()}
    parts = [_save(f"{key}/{name}", each) for name, each in _items(value)]
    return {name: array for part in parts for name, array in part.items()}


def _load(key: str, value: Any, state: Weights, device: torch.device) -> Any:
    """Return the attribute as it was saved. Whatever can be changed in place is."""
    if isinstance(value, Tensor) and value.shape == state[key].shape:
        value.detach().copy_(torch.tensor(state[key]))
    elif isinstance(value, Tensor) or (value is None and key in state):
        return torch.tensor(state[key], device=device)
    elif isinstance(value, np.ndarray):
        return state[key].copy()
    elif isinstance(value, int | float | np.number):
        return state[key].item()
    elif isinstance(value, nn.Module):
        value.load_state_dict(to_tensors(state, f"{key}/"))
    elif isinstance(value, Optimizer):
        load_optimizer(
            value.torch_optimizer, value.parameters, under(state, _prefix_of_optimizer(key))
        )
    elif isinstance(value, torch.optim.Optimizer):
        load_optimizer(value, _numbered_parameters(value), under(state, f"{key}/"))
    elif isinstance(value, Learner):
        value.load_state_dict(under(state, f"{key}/"))
    for name, each in _items(value):
        value[name] = _load(f"{key}/{name}", each, state, device)
    return value


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _prefix_of_optimizer(key: str) -> str:
    """The checkpoint format calls a learner's main optimizer `adam`."""
    return "adam/" if key == "optimizer" else f"{key}/"


def _numbered_parameters(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return {str(number): each for number, each in enumerate(parameters)}
