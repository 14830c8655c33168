"""The learner's worker: feeds batches to an algorithm's learner and returns what it learned."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from playfield.actors.interfaces import Weights
from playfield.learners.core.algorithm import Assessor, Labeller, Learner, Phase, Phased
from playfield.learners.core.data_parallel import Rendezvous
from playfield.learners.core.device import Device
from playfield.learners.styles.teacher import Pupil, Teacher
from playfield.replay.common.errors import LearnerError, PlayfieldError, describe, fitting
from playfield.replay.common.handle import Handle
from playfield.replay.common.prefetch import prefetch
from playfield.replay.common.stopwatch import Spent, Stopwatch
from playfield.replay.common.stores import DatasetRef
from playfield.replay.spec import ObsSpec
from playfield.replay.table import HoldsOut, ListsEpisodes, Packed, Reader, Switches

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Trained:
    updates: int
    weights: Weights | None
    metrics: dict[str, float]
    spent: Spent


class LearnerWorker:
    def __init__(self, learner: Learner, compute: Device, table: Reader, spec: ObsSpec) -> None:
        self._learner, self._compute, self._table, self._spec = learner, compute, table, spec
        self._on_gpu = compute.device.type == "cuda"
        self._latest: dict[str, float] = {}
        self._labels = self._label_all()
        self._watch = Stopwatch()
        self.use_shards(table.shards)

    def _decode(self, packed: Packed) -> Batch:
        batch = {name: torch.from_numpy(array) for name, array in packed.decode(self._spec).items()}
        return {name: each.pin_memory() for name, each in batch.items()} if self._on_gpu else batch

    def __str__(self) -> str:
        return str(self._compute)

    def status_line(self) -> str:
        return ", ".join(f"{name} {value:.4g}" for name, value in self._latest.items())

    def precision(self) -> str:
        return self._compute.precision

    def open(self, address: str) -> int:
        return self._compute.parallel.open(address)

    def join(self, rendezvous: Rendezvous, seconds: float, address: str) -> None:
        self._compute.parallel.join(rendezvous, address, self._compute.device, seconds)

    def use_shards(self, shards: Sequence[Handle]) -> None:
        self._table.shards = self._watch.timing(shards)

    def _batches(self, packed: Iterable[Packed]) -> Iterator[Batch]:
        # On a CPU a decoding thread would only take time from the update.
        decoded = (
            prefetch(packed, self._decode, 4, 2) if self._on_gpu else map(self._decode, packed)
        )
        for batch in decoded:
            yield {n: each.to(self._compute.device, non_blocking=True) for n, each in batch.items()}

    def train(self, updates: int, progress: float, publish: bool = True) -> Trained:
        """Run some updates. The device is only waited for after the last."""
        watch, priorities = self._watch, []
        metrics: dict[str, list[torch.Tensor]] = {}
        watch.take()  # what came between two calls, such as a save, is no part of either
        with watch("replay"):
            for batch in self._batches(packed := self._table.take(updates)):
                with watch("learning"), _own_failures():
                    scalars, priority = self._learner.update(batch, progress)
                for name, scalar in scalars.items():
                    metrics.setdefault(name, []).append(scalar)
                if priority is not None:
                    priorities.append(priority)

        with watch("learning"):
            own = [torch.stack(each).mean().item() for each in metrics.values()]
            joint = self._compute.parallel.mean(torch.tensor(own, device=self._compute.device))
        self._latest = means = dict(zip(metrics, joint.tolist(), strict=True))
        if not math.isfinite(means["loss"]):
            raise LearnerError(f"the loss became {means['loss']}; try a lower learning_rate")
        with watch("transfer"):
            weights = self._weights() if publish else None
            if priorities:
                self._table.update(packed, torch.cat(priorities).cpu().numpy())
        spent = watch.take()
        waited = 1 - spent.seconds["learning"] / sum(spent.seconds.values())
        means |= self._table.metrics() | {"data_wait": waited}
        return Trained(updates, weights, means, spent)

    def _weights(self) -> Weights:
        weights = self._learner.weights()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise LearnerError("the weights became NaN or infinite; try a lower learning_rate")
        return weights

    def assess(self) -> dict[str, float]:
        """Figures for the held-out steps, if there are any."""
        if not (isinstance(self._table, HoldsOut) and isinstance(self._learner, Assessor)):
            return {}
        figures = self._learner.assess(self._batches(self._table.held_out()))
        return {f"held_out_{name}": value for name, value in figures.items()}

    def label_more(self, seconds: float = 1) -> list[dict[str, Any]]:
        """A row for each of the dataset's next episodes; none once all are done."""
        deadline, rows = time.monotonic() + seconds, []
        for row in self._labels:
            rows.append(row)
            if time.monotonic() > deadline:
                break
        return rows

    def _label_all(self) -> Iterator[dict[str, Any]]:
        if isinstance(self._table, ListsEpisodes) and isinstance(self._learner, Labeller):
            for facts, packed in self._table.each_episode():
                (batch,) = self._batches([packed])
                yield facts | self._learner.label(batch)

    def begin(
        self, phase: Phase, threads: int, given: DatasetRef | None, own: DatasetRef
    ) -> Weights:
        """Returns the weights that actors are to have in it."""
        assert isinstance(self._table, Switches) and isinstance(self._learner, Phased)
        torch.set_num_threads(threads)
        path = given.local_path() if given else None
        self._table.begin(phase.offline, path, own.local_path())
        self._learner.begin(phase.name)
        return self._weights()

    def consult(self, teacher: Teacher) -> None:
        assert isinstance(self._learner, Pupil)
        with fitting():
            self._learner.consult(teacher)

    def flush(self) -> None:
        self._table.flush()

    def save(self) -> tuple[Weights, Weights]:
        return self._weights(), self._learner.state()

    def restore(self, weights: Weights, state: Weights) -> None:
        with fitting():
            self._learner.restore(weights, state)


@contextmanager
def _own_failures() -> Iterator[None]:
    """Tell a failed update from a failure to get its batch, after which the learner is whole."""
    try:
        yield
    except PlayfieldError:
        raise
    except Exception as error:
        raise LearnerError(f"the learner failed: {describe(error)}") from error
