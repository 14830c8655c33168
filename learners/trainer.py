"""The learner's worker: feeds batches to an algorithm's learner and returns what it learned."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from actors.interfaces import Weights
from learners.algorithm import Learner
from learners.compute import Compute
from replay.errors import PlayfieldError
from replay.spec import ObsSpec
from replay.table import Packed, Reader

Batch = dict[str, torch.Tensor]
_PREFETCH_BATCHES = 4


@dataclass(frozen=True)
class Trained:
    updates: int
    weights: Weights
    metrics: dict[str, float]
    busy_seconds: float


def prefetch(packed: Iterable[Packed], decode: Callable[[Packed], Batch]) -> Iterator[Batch]:
    """Decode a few batches ahead, in threads."""
    ahead: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in packed:
            ahead.append(pool.submit(decode, batch))
            if len(ahead) > _PREFETCH_BATCHES:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class Trainer:
    def __init__(self, learner: Learner, compute: Compute, table: Reader, spec: ObsSpec) -> None:
        self._learner, self._compute, self._table, self._spec = learner, compute, table, spec
        self._on_gpu = compute.device.type == "cuda"

    def _decode(self, packed: Packed) -> Batch:
        batch = {name: torch.from_numpy(array) for name, array in packed.decode(self._spec).items()}
        return {name: each.pin_memory() for name, each in batch.items()} if self._on_gpu else batch

    def __str__(self) -> str:
        return str(self._compute)

    def train(self, updates: int, progress: float) -> Trained:
        """Run some updates. The device is only waited for after the last."""
        started = time.perf_counter()
        device = self._compute.device
        packed, metrics, priorities = self._table.take(updates), [], []
        # On a CPU a decoding thread would only take time from the update.
        for batch in prefetch(packed, self._decode) if self._on_gpu else map(self._decode, packed):
            batch = {name: each.to(device, non_blocking=True) for name, each in batch.items()}
            scalars, priority = self._learner.update(batch, progress)
            metrics.append(scalars)
            if priority is not None:
                priorities.append(priority)

        means = {name: torch.stack([m[name] for m in metrics]).mean().item() for name in metrics[0]}
        weights = self._learner.weights()
        if not math.isfinite(means["loss"]):
            raise PlayfieldError(f"the loss became {means['loss']}; try a lower learning_rate")
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise PlayfieldError("the weights became NaN or infinite; try a lower learning_rate")
        if priorities:
            self._table.update(packed, torch.cat(priorities).cpu().numpy())
        means |= self._table.metrics()
        return Trained(updates, weights, means, time.perf_counter() - started)

    def save(self) -> tuple[Weights, Weights]:
        self._table.flush()
        return self._learner.weights(), self._learner.state()

    def restore(self, weights: Weights, state: Weights) -> None:
        self._learner.restore(weights, state)
