"""A learner's worker trains here as it does in a run, but on a fixed list of batches."""

from collections.abc import Iterable
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from playfield.benchmarks.gpu_parts.cases import CASES, FROM_DATASET
from playfield.learners.core.config.build import build_config
from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.core.device import LearnerContext, set_up
from playfield.learners.core.factories import make_learner
from playfield.learners.core.worker import LearnerWorker, Trained
from playfield.replay.common.notices import collecting_notices
from playfield.replay.table import Packed, Reader

THREADS = 2
_BATCHES = 6


class _ListReader(Reader):
    """Every call gets the same batches, so two workers see the same data after any history."""

    def __init__(self, batches: list[Packed]) -> None:
        self._batches = batches

    @override
    def take(self, count: int) -> Iterable[Packed]:
        return list(islice(cycle(self._batches), count))


class Trainee:
    """A trainee is one algorithm's worker, with its `cluster` preset unless told otherwise."""

    def __init__(
        self,
        algo: str,
        device: str,
        precision: str = "auto",
        parallel: DataParallel | None = None,
        **settings: Any,
    ) -> None:
        case = CASES[algo]
        given = {"algo": algo, "preset": "cluster", "device": device, "precision": precision}
        self.config = build_config(given | FROM_DATASET.get(algo, {}) | settings)
        precision = set_up(device, precision, THREADS)
        parallel = parallel or DataParallel()
        context = LearnerContext(case.spec, 0, torch.device(device), precision, parallel)
        rng = np.random.default_rng(0)
        readers: dict[str, Reader] = {
            phase: _ListReader([make(rng, self.config) for _ in range(_BATCHES)])
            for phase, make in case.batches.items()
        }
        self.phases = list(readers)
        with collecting_notices() as self.notices:
            self.worker = LearnerWorker(make_learner(self.config, context), readers)
        self._phase: str | None = None

    def enter(self, phase: str) -> None:
        """Begin a phase, if the algorithm has several and is in another."""
        if len(self.phases) > 1 and phase != self._phase:
            self._phase = phase
            self.worker.begin_phase(phase, THREADS, None)

    def train(self, updates: int, progress: float = 0) -> Trained:
        """Run some updates, and wait for the device."""
        trained = self.worker.train(updates, progress, False)
        self.notices += trained.notices
        return trained
