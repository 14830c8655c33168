"""The learner's worker: feeds batches to an algorithm's learner and returns what it learned."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from actors.interfaces import Weights
from learners.algorithm import Learner
from learners.compute import Compute
from replay.client import PackedBatch, TableReader
from replay.errors import PlayfieldError
from replay.frames import ObsSpec

Batch = dict[str, torch.Tensor]
_PREFETCH_BATCHES = 4


@dataclass(frozen=True)
class Trained:
    updates: int
    weights: Weights
    metrics: dict[str, float]
    busy_seconds: float


def prefetch(
    packed: Iterator[PackedBatch], decode: Callable[[PackedBatch], Batch]
) -> Iterator[tuple[PackedBatch, Batch]]:
    """Decode a few batches ahead in threads. Only the caller's thread talks to the shards."""
    ahead: deque[tuple[PackedBatch, Future[Batch]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in packed:
            ahead.append((batch, pool.submit(decode, batch)))
            if len(ahead) > _PREFETCH_BATCHES:
                oldest, decoding = ahead.popleft()
                yield oldest, decoding.result()


class Trainer:
    def __init__(
        self,
        learner: Learner,
        compute: Compute,
        table: TableReader,
        spec: ObsSpec,
        batch_size: int,
        batches_per_call: int,
    ) -> None:
        self._learner = learner
        self._compute = compute
        self._table = table
        on_gpu = compute.device.type == "cuda"

        def decode(packed: PackedBatch) -> Batch:
            batch = {name: torch.from_numpy(array) for name, array in packed.decode(spec).items()}
            return {name: each.pin_memory() for name, each in batch.items()} if on_gpu else batch

        # On a CPU a decoding thread would only take time from the update.
        packed = table.batches(batch_size, batches_per_call)
        self._batches = prefetch(packed, decode) if on_gpu else ((p, decode(p)) for p in packed)

    def __str__(self) -> str:
        return str(self._compute)

    def train(self, updates: int, progress: float) -> Trained:
        """Run some updates. The device is only waited for after the last."""
        started = time.perf_counter()
        device = self._compute.device
        used, metrics, priorities = [], [], []
        for packed, batch in islice(self._batches, updates):
            batch = {name: each.to(device, non_blocking=True) for name, each in batch.items()}
            scalars, priority = self._learner.update(batch, progress)
            used.append(packed)
            metrics.append(scalars)
            priorities.append(priority)

        means = {name: torch.stack([m[name] for m in metrics]).mean().item() for name in metrics[0]}
        weights = self._learner.weights()
        if not math.isfinite(means["loss"]):
            raise PlayfieldError(f"the loss became {means['loss']}; try a lower learning_rate")
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise PlayfieldError("the weights became NaN or infinite; try a lower learning_rate")
        self._table.update(used, torch.cat(priorities).cpu().numpy())
        means["replay_items"] = sum(status.items for status in self._table.statuses)
        means["dropped_priorities"] = sum(s.dropped_priorities for s in self._table.statuses)
        return Trained(updates, weights, means, time.perf_counter() - started)

    def save(self) -> tuple[Weights, Weights]:
        self._table.flush()
        return self._learner.weights(), self._learner.state()

    def restore(self, weights: Weights, state: Weights) -> None:
        self._learner.restore(weights, state)
