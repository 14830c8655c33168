"""Batches go from a table's arrays to the learner's device here, and metrics come back."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from playfield.learners.core.device import LearnerContext
from playfield.learners.core.learner import Batch, Metrics
from playfield.replay.common.errors import LearnerError
from playfield.replay.common.prefetch import prefetch
from playfield.replay.table import Packed


def on_device(packed: Iterable[Packed], context: LearnerContext) -> Iterator[Batch]:
    """Decode each batch, and move it to the device."""
    on_gpu = context.device.type == "cuda"

    def decode(each: Packed) -> Batch:
        arrays = each.decode(context.spec.obs)
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return {name: tensor.pin_memory() for name, tensor in batch.items()} if on_gpu else batch

    # On a CPU a decoding thread would only take time from the update.
    batches = prefetch(packed, decode, ahead=4, threads=2) if on_gpu else map(decode, packed)
    for batch in batches:
        yield {name: tensor.to(context.device, non_blocking=True) for name, tensor in batch.items()}


class Results:
    """This collects what one call's updates return. The device is waited for only at the end."""

    def __init__(self) -> None:
        self._scalars: dict[str, list[Tensor | float]] = {}
        self._priorities: list[Tensor] = []

    def add(self, metrics: Metrics) -> None:
        """Keep the results of one update, without the graph that made them."""
        if not (isinstance(metrics, dict) and "loss" in metrics):
            raise LearnerError("update() should return a dict of metrics, with `loss` among them")
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                value = value.detach()
            if name == "priorities":
                self._priorities.append(torch.as_tensor(value))
            elif isinstance(value, Tensor) and value.numel() != 1:
                shape = tuple(value.shape)
                raise LearnerError(
                    f"the metric {name!r} should be one number, but has shape {shape}"
                )
            else:
                self._scalars.setdefault(name, []).append(value)

    def means(self, context: LearnerContext) -> dict[str, float]:
        """Return the mean of each metric, over these updates and over all learners."""
        own = torch.tensor(list(map(_mean, self._scalars.values())), device=context.device)
        return dict(zip(self._scalars, context.parallel.mean(own).tolist(), strict=True))

    def priorities(self) -> np.ndarray | None:
        """Return the new priorities of all the batches in turn, if the learner gave any."""
        return torch.cat(self._priorities).float().cpu().numpy() if self._priorities else None


def _mean(values: Sequence[Tensor | float]) -> float:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) == len(values):
        return torch.stack(tensors).float().mean().item()
    return fmean(map(float, values))
