"""Batches go from a table's arrays to the learner's device here, and metrics come back."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from playfield.learners.core.device import LearnerContext
from playfield.learners.core.learner import Batch, Metrics
from playfield.learners.core.staging import THREADS, Staging
from playfield.replay.common.errors import LearnerError
from playfield.replay.table import Packed, decodes_as_usual


class Feeder:
    """The feeder decodes batches onto the learner's device. The learner may keep any of them."""

    def __init__(self, context: LearnerContext) -> None:
        self._spec = context.spec.obs
        on_gpu = context.device.type == "cuda"
        self._staging = Staging(self._spec, context.device) if on_gpu else None

    def batches(self, packed: Iterable[Packed]) -> Iterator[Batch]:
        """Yield the batches, in order."""
        if self._staging:
            yield from self._staging.batches(packed)
            return
        # The learner's cores are idle between updates. Decoding ahead would only take their time.
        threads = min(torch.get_num_threads(), THREADS)
        with ThreadPoolExecutor(threads) if threads > 1 else nullcontext() as pool:
            for each in packed:
                if decodes_as_usual(each):
                    columns, frames = each.split()
                    arrays = columns | frames.stacked(self._spec, pool)
                else:
                    arrays = each.decode(self._spec)
                yield {name: torch.from_numpy(array) for name, array in arrays.items()}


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
