"""The learner's worker feeds batches to an algorithm's learner, and returns what it learned.

The driver imports this module for the names of the methods, so torch is imported inside them.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import Weights
from playfield.actors.shared_gpu import GpuAddress
from playfield.learners.core.config.composed import Config
from playfield.learners.core.divergence import DivergenceCheck
from playfield.learners.core.factories import make_learner, make_phases
from playfield.learners.core.initial_weights import InitialWeights
from playfield.replay.common.errors import LearnerError, PlayfieldError, describe, fitting
from playfield.replay.common.handle import Worker
from playfield.replay.common.notices import collecting_notices
from playfield.replay.common.stopwatch import Spent, Stopwatch
from playfield.replay.common.stores import DatasetRef
from playfield.replay.table import Reader, ReaderContext, Shards, Table

if TYPE_CHECKING:
    from playfield.learners.core.data_parallel import Rendezvous
    from playfield.learners.core.learner import Learner


@dataclass(frozen=True)
class Trained:
    """This reports what one call to `train` did."""

    updates: int
    weights: Weights | None
    metrics: dict[str, float]
    spent: Spent
    notices: list[str] = field(default_factory=list)  # warnings, each shown once in a run


@dataclass(frozen=True)
class LearnerJob:
    """A job holds all that a learner's worker is built from."""

    config: Config
    spec: EnvSpec
    seed: int
    device: str = "cpu"
    threads: int = 1
    rank: int = 0
    learners: int = 1
    shards: Shards = ()
    rows_per_shard: int = 0
    dataset: DatasetRef | None = None
    prepared: Any = None
    initial: InitialWeights | None = None

    def start(self) -> "LearnerWorker":
        """Build the learner and its readers in this process."""
        import torch

        from playfield.learners.core.data_parallel import DataParallel
        from playfield.learners.core.device import LearnerContext, set_up

        config = self.config
        precision = set_up(self.device, config.precision, self.threads)
        torch.manual_seed(self.seed + self.rank)  # for plug-ins that draw from it, as dropout does
        parallel = DataParallel(self.rank, self.learners)
        context = LearnerContext(
            self.spec, self.seed, torch.device(self.device), precision, parallel, self.prepared
        )
        reading = ReaderContext(
            self.spec.obs,
            self.seed,
            self.shards,
            self.rows_per_shard,
            self.rank,
            self.learners,
            config.publish_every_updates,
            self.dataset.local_path() if self.dataset else None,
        )
        tables = {phase.name: phase.table for phase in make_phases(config, self.spec)}
        readers: dict[Table, Reader] = {}
        for table in tables.values():
            if table is not None and table not in readers:
                readers[table] = table.reader(reading)
        by_phase = {name: readers[table] for name, table in tables.items() if table}
        with collecting_notices() as notices:
            worker = LearnerWorker(make_learner(config, context, self.initial), by_phase)
        worker.first_notices = notices
        worker.use_shards(self.shards)
        return worker


class LearnerWorker(Worker):
    """This worker runs one learner, with a reader for each phase that learns."""

    def __init__(self, learner: "Learner[Any, Any]", readers: dict[str, Reader]) -> None:
        from playfield.learners.core.batches import Feeder
        from playfield.learners.core.updater import Updater

        self._learner = learner
        self._updater = Updater(learner)
        self._context = learner.context
        self._batches = Feeder(learner.context).batches
        self._readers_by_phase = readers
        self._readers = list(dict.fromkeys(readers.values()))
        self._reader = self._readers[0]  # that of the present phase
        self.first_notices: list[str] = []  # from building it, which the first call hands on
        self._latest: dict[str, float] = {}
        self._labels = self._label_all()
        self._watch = Stopwatch()
        self._divergence = DivergenceCheck(self._context.precision)

    def device(self) -> str:
        """Return the device and the precision, as words."""
        return self._context.describe()

    def gpu(self) -> GpuAddress:
        """Return the address of this learner's GPU, for the actors that share it."""
        return GpuAddress.of_this_process()

    def precision(self) -> str:
        """Return the precision that `auto` came to on this device."""
        return self._context.precision

    @override
    def status_line(self) -> str:
        return ", ".join(f"{name} {value:.4g}" for name, value in self._latest.items())

    def open_rendezvous(self, address: str) -> int:
        """Open the place where the learners meet, and return its port."""
        return self._context.parallel.open(address)

    def join(self, rendezvous: "Rendezvous", seconds: float, address: str) -> None:
        """Join the other learners. `address` is this machine's."""
        self._context.parallel.join(rendezvous, address, self._context.device, seconds)

    def use_shards(self, shards: Shards) -> None:
        """Read from these shards from now on."""
        for reader in self._readers:
            reader.shards = self._watch.timing(shards)

    def begin_phase(self, name: str, threads: int, recorded: DatasetRef | None) -> Weights:
        """Start one of several phases, and return the weights that actors are to have in it."""
        import torch

        torch.set_num_threads(threads)
        path = recorded.local_path() if recorded else None
        for reader in self._readers:
            reader.begin_phase(reader is self._readers_by_phase.get(name), path)
        self._reader = self._readers_by_phase.get(name, self._reader)
        self._updater.disturb()
        self._learner.begin_phase(name)
        return self.weights()

    def train(self, updates: int, progress: float, publish: bool = True) -> Trained:
        """Run some updates. The device is only waited for after the last."""
        from playfield.learners.core.batches import Results

        watch = self._watch
        results = Results()
        watch.take()  # what came between two calls, such as a save, is no part of either
        replays = self._updater.replays
        with collecting_notices() as notices, watch("replay"):
            packed = self._reader.take(updates)
            for batch in self._batches(packed):
                with watch("learning"), _own_failures():
                    results.add(self._updater.learn(batch, progress))
        with watch("learning"):
            metrics = results.means(self._context)
        self._divergence.check(metrics["loss"], updates)
        if not self._latest:
            self._context.parallel.check_in_step(self._learner.network.parameters())
        self._latest = metrics
        with watch("transfer"):
            weights = self.weights() if publish else None
            priorities = results.priorities()
            if priorities is not None:
                self._reader.update(packed, self._divergence.usable(priorities))
        spent = watch.take()
        waited = 1 - spent.seconds["learning"] / sum(spent.seconds.values())
        metrics = metrics | self._reader.metrics() | {"data_wait": waited}
        notices, self.first_notices = [*self.first_notices, *notices], []
        metrics["captured_updates"] = (self._updater.replays - replays) / updates
        return Trained(updates, weights, metrics, spent, notices)

    def validate(self) -> dict[str, float]:
        """Return figures for the held-out steps, if there are any."""
        held_out = chain.from_iterable(reader.held_out() for reader in self._readers)
        self._updater.disturb()
        with self._learner.evaluating():
            figures = self._learner.validate(self._batches(held_out))
        return {f"held_out_{name}": float(value) for name, value in figures.items()}

    def label_more(self, seconds: float = 1) -> list[dict[str, Any]]:
        """Return a row for each of the dataset's next episodes, and none once all are done."""
        deadline = time.monotonic() + seconds
        rows = []
        with self._learner.evaluating():
            for row in self._labels:
                rows.append(row)
                if time.monotonic() > deadline:
                    break
        return rows

    def flush(self) -> None:
        """Wait until the shards have every priority."""
        self._reader.flush()

    def save(self) -> tuple[Weights, Weights]:
        """Return the weights, and the rest of the learner's state."""
        return self.weights(), self._learner.state_dict()

    def restore(self, weights: Weights, state: Weights) -> None:
        """Go on from what `save` returned."""
        self._updater.disturb()
        with fitting():
            self._learner.restore(weights, state)

    def weights(self) -> Weights:
        """Return a copy of the weights, which must be finite."""
        weights = self._learner.weights()
        # A buffer, such as an attention mask, may be infinite on purpose.
        trained = dict(self._learner.network.named_parameters())
        for name, array in weights.items():
            if not np.isfinite(array).all() and (name in trained or np.isnan(array).any()):
                raise LearnerError("the weights became NaN or infinite; try a lower learning_rate")
        return weights

    def _label_all(self) -> Iterator[dict[str, Any]]:
        for facts, packed in self._reader.each_episode():
            (batch,) = self._batches([packed])
            yield facts | self._learner.label(batch)


@contextmanager
def _own_failures() -> Iterator[None]:
    """Tell a failed update from a failure to get its batch, after which the learner is whole."""
    try:
        yield
    except PlayfieldError:
        raise
    except Exception as error:
        raise LearnerError(f"the learner failed: {describe(error)}") from error
