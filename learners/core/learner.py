"""A learner turns batches into gradient steps, and holds the state between them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from playfield.actors.interfaces import Weights
from playfield.learners.core.config.composed import Config
from playfield.learners.core.device import LearnerContext
from playfield.learners.core.state import load_attributes, save_attributes, skeletons
from playfield.learners.core.weights import (
    to_arrays,
    to_tensors,
)
from playfield.learners.nets.encoder import Encoder

AnyConfig = TypeVar("AnyConfig", bound=Config)
AnyNetwork = TypeVar("AnyNetwork", bound=nn.Module)
Batch = dict[str, Tensor]
Metrics = dict[str, Tensor | float]


class _NotesItsStart(type):
    """A learner's attributes are complete only once the `__init__` of its own class has ended."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        learner = super().__call__(*args, **kwargs)
        if type(learner).state_dict is Learner.state_dict:
            learner._at_start = skeletons(learner._saved_attributes())
        return learner


class Learner(Generic[AnyConfig, AnyNetwork], metaclass=_NotesItsStart):
    """This is the base of all learners. A subclass defines `update`.

    A checkpoint holds the network and the other attributes: tensors, arrays, numbers and text,
    anything with a `state_dict`, and containers of those. An attribute whose name starts with an
    underscore is left out.
    """

    _at_start: Mapping[str, str] = {}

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
        """Let every encoder learn from the first batch how to centre their inputs."""
        if "obs" in batch:
            for module in self._modules():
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
        modes = {module: module.training for module in self._modules()}
        for module in modes:
            module.training = False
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
        state = save_attributes(self._saved_attributes(), self._at_start)
        return state | {"updates": np.array(self.updates)}

    def load_state_dict(self, state: Weights) -> None:
        """Go on from what `state_dict` returned. The network has its weights already."""
        vars(self).update(load_attributes(self._saved_attributes(), state, self.context.device))
        self.updates = int(state["updates"])

    def restore(self, weights: Weights, state: Weights) -> None:
        """Go on from a checkpoint."""
        self.network.load_state_dict(to_tensors(weights))
        self.load_state_dict(state)

    def _saved_attributes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not name.startswith("_") and name not in ("network", "updates")
        }

    def _modules(self) -> list[nn.Module]:
        """Return every module that an attribute holds, such as a target network's, each once."""
        values = list(vars(self).values())
        for value in values:  # which grows as containers are opened
            if isinstance(value, dict | list | tuple):
                values += value.values() if isinstance(value, dict) else value
        roots = [each for each in values if isinstance(each, nn.Module)]
        return list(dict.fromkeys(module for root in roots for module in root.modules()))
