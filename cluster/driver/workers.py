"""The driver starts a run's workers here, and moves their state to and from checkpoints."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from playfield.actors import seeds
from playfield.actors.actor import Actor
from playfield.actors.evaluation import Evaluator
from playfield.actors.interfaces import ActorContext, Weights
from playfield.actors.settings import Mark
from playfield.actors.shared_gpu import GpuAddress, SharedGpu
from playfield.cluster.backends.backend import Backend, Resources
from playfield.cluster.backends.sharing import dataset_ref
from playfield.cluster.driver.placement import Plan
from playfield.cluster.driver.shutdown import close_all
from playfield.cluster.run.experiment import Experiment
from playfield.learners.core.checkpoint import Arrays, Checkpoint, Counters
from playfield.learners.core.factories import make_phases, make_runner
from playfield.learners.core.phase import Phase, fed_table
from playfield.learners.core.worker import LearnerJob, LearnerWorker
from playfield.replay.common import clock, plugins
from playfield.replay.common.errors import InputError, PlayfieldError, WorkerLostError
from playfield.replay.common.handle import Future, Handle, Result, Worker
from playfield.replay.common.stores import DatasetRef, Store, scratch_folder
from playfield.replay.table import Shard, make_shard

if TYPE_CHECKING:
    from playfield.learners.core.data_parallel import Rendezvous

START_SECONDS = 300
# Learners never time each other out: only the driver can tell a stall from a pause.
_COLLECTIVE_SECONDS = 30 * 24 * 3600
_COPIED_BYTES_PER_SECOND = 5e6  # at the least
MAX_LOSSES_IN_A_ROW = 3  # of one worker, with no progress between them


class TimedOutError(PlayfieldError):
    """A worker did not answer a call that the driver was waiting for."""


class ShardLostError(WorkerLostError):
    """The shard with this `index` was lost while it was being saved."""

    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.index = index


@dataclass(frozen=True)
class SharedData:
    """This is what the run reads and writes, as a worker on any machine reaches it."""

    record_place: str | None = None
    record: Store | None = None
    dataset: DatasetRef | None = None
    parts_recorded: int = 0  # before this stretch of the run


class Workers:
    """These are the shards, learners, actors and evaluator of one run."""

    def __init__(
        self,
        backend: Backend,
        experiment: Experiment,
        plan: Plan,
        counters: Counters,
        data: SharedData,
        again: bool = False,
    ) -> None:
        """When starting `again`, machines may be gone. The learners and one actor then claim no
        cores, so that they fit on whatever is left; a GPU is waited for as a node is."""
        self._backend = backend
        self._experiment = experiment
        self._config = config = experiment.config
        self._plan = plan
        self._counters = counters
        self._data = data
        self._phase: Phase | None = None  # of a run that has several
        self.records = data.record is not None
        phases = experiment.phases()
        self._table = fed_table(phases)
        self._has_recording_phase = any(phase.records for phase in phases)
        self._learner_seconds = _copying_seconds(data.dataset)
        self._learner_seconds += max(START_SECONDS, 60 * config.wait_minutes if again else 0)

        self._first = incarnation = self._new_incarnation()
        self.shards = [self._spawn_shard(index, incarnation) for index in range(plan.shards)]
        self.learners = [
            self._spawn_learner(rank, incarnation, claims=not again)
            for rank in range(len(plan.homes))
        ]
        self.actors = [
            self._spawn_actor(index, incarnation, claims=index > 0 or not again)
            for index in range(plan.actors)
        ]
        self._evaluator: Handle[Evaluator] | None = None

    @property
    def evaluator(self) -> Handle[Evaluator]:
        """Return the evaluator, which is started only when it is first needed."""
        if self._evaluator is None:
            self._evaluator = self._spawn_evaluator(self._first)
        return self._evaluator

    def wait_until_ready(self) -> str:
        """Wait for all but the actors. Return the learner's description of its device."""
        for shard in self.shards:
            self.result(shard.call(Worker.ping), "starting a shard", START_SECONDS)
        doing = "starting the learner"
        devices = self._ask_learners(
            doing, lambda each: each.call(LearnerWorker.device), self._learner_seconds
        )
        precisions = set(self._ask_learners(doing, lambda each: each.call(LearnerWorker.precision)))
        if len(precisions) > 1:
            raise InputError(
                f"the learners' devices would use {' and '.join(sorted(precisions))}, whose "
                "gradients cannot be mixed; choose one with --precision"
            )
        if len(self.learners) > 1:
            self._join_learners()
        return devices[0]

    def wait_for_actors(self) -> None:
        """Wait for those that there was room for, so that a bad env is known before training."""
        for actor in self.actors[: self._plan.actors]:
            with suppress(WorkerLostError):  # the driver will replace it
                self.result(actor.call(Worker.ping), "starting a worker", START_SECONDS)
        self._backend.workers_are_ready()

    def add_actor(self) -> None:
        """Start one more. If no machine has a core for it, it waits for one."""
        self.actors.append(self._spawn_actor(len(self.actors), self._new_incarnation()))

    def replace_actor(self, index: int, last: bool) -> None:
        """Start another. The `last` claims no core, since the only free machine may be gone."""
        self._backend.kill(self.actors[index])
        self.actors[index] = self._spawn_actor(index, self._new_incarnation(), claims=not last)

    def replace_evaluator(self) -> None:
        """Start another evaluator."""
        self._backend.kill(self.evaluator)
        self._evaluator = self._spawn_evaluator(self._new_incarnation())

    def kill_shard(self, index: int) -> None:
        """End a shard that is taken for lost, so that nobody waits for it any longer."""
        self._backend.kill(self.shards[index])

    def replace_shard(self, index: int, checkpoint: Checkpoint | None) -> None:
        """Replace a killed shard, fill the new one from the checkpoint, and tell its users."""
        self.shards[index] = self._spawn_shard(index, self._new_incarnation())
        self.result(self.shards[index].call(Worker.ping), "starting a shard", START_SECONDS)
        if checkpoint:
            self._restore_shards([index], checkpoint)
        # These calls run before any later one of ours.
        for actor in self.actors:
            actor.call(Actor.use_shards, list(self.shards))
        for learner in self.learners:
            learner.call(LearnerWorker.use_shards, list(self.shards))

    def begin_phase(self, phase: Phase) -> Weights:
        """Tell the workers, with no call in flight. Return the weights for the actors."""
        self._phase = phase
        if phase.has_actors:
            for actor in self.actors:
                self._tell_phase(actor, phase)
        recorded = None
        if self._has_recording_phase:
            assert self._data.record_place and self._data.record
            recorded = dataset_ref(self._data.record_place, self._data.record, grows=True)
        threads = self._plan.threads_in(phase)
        weights = self._ask_learners(
            "starting a phase",
            lambda each: each.call(LearnerWorker.begin_phase, phase.name, threads, recorded),
            START_SECONDS + _copying_seconds(recorded),
        )
        return weights[0]

    def weights(self) -> Weights:
        """Return the learner's weights."""
        return self.result(self.learners[0].call(LearnerWorker.weights), "starting the learner")

    def validate(self) -> dict[str, float]:
        """Return the learner's figures for the held-out data."""
        return self.result(
            self.learners[0].call(LearnerWorker.validate), "scoring the held-out data"
        )

    def label_more(self) -> list[dict[str, Any]]:
        """Return the learner's labels of the dataset's next episodes."""
        return self.result(
            self.learners[0].call(LearnerWorker.label_more), "labelling the episodes"
        )

    def seal_shards(self) -> None:
        """Have the shards take no more steps, since an actor may still send some during a save."""
        for shard in self.shards:
            shard.call(Shard.seal)  # which runs before any later call of ours

    def flush(self) -> None:
        """Wait until the shards have all that the learners sent them."""
        self._ask_learners("saving the learner", lambda each: each.call(LearnerWorker.flush))

    def save(self, with_replay: bool = True) -> Iterator[tuple[str, Arrays]]:
        """Return a checkpoint's files as of now, when no other call may be in flight.

        The training may go on as soon as this returns. The replay's files are fetched one at a
        time, by whichever thread iterates.
        """
        weights, state = self.result(
            self.learners[0].call(LearnerWorker.save), "saving the learner"
        )
        shards = list(self.shards) if with_replay else []
        snapshots = [shard.call(Shard.begin_save) for shard in shards]
        counts = [self._from_shard(index, call) for index, call in enumerate(snapshots)]
        return chain([("weights", weights), ("learner", state)], self._pieces(shards, counts))

    def _pieces(
        self, shards: Sequence[Handle[Shard]], counts: Sequence[int]
    ) -> Iterator[tuple[str, Arrays]]:
        """The shards take turns, since all of them are overwriting their oldest rows."""
        for piece in range(max(counts, default=0)):
            for index, shard in enumerate(shards):
                if piece < counts[index]:
                    arrays = self._from_shard(index, shard.call(Shard.save_piece, piece))
                    yield f"replay-{index}-{piece}", arrays

    def _from_shard(self, index: int, future: Future[Result]) -> Result:
        try:
            return self.result(future, "saving the replay")
        except (WorkerLostError, TimedOutError) as error:
            raise ShardLostError(index, error) from error

    def end_save(self) -> None:
        """Have the shards free what a failed save has not fetched."""
        for shard in self.shards:
            shard.call(Shard.end_save)

    def restore(self, checkpoint: Checkpoint) -> Weights:
        """Restore the shards and the learners, and return the weights."""
        self._restore_shards(range(len(self.shards)), checkpoint)
        return self.restore_learner(checkpoint)

    def restore_learner(self, checkpoint: Checkpoint) -> Weights:
        """Restore only the learners, and return the weights."""
        weights = checkpoint.read("weights")
        with checkpoint.loading():
            state = checkpoint.read("learner")
            self._ask_learners(
                "restoring the learner",
                lambda each: each.call(LearnerWorker.restore, weights, state),
            )
        return weights

    def close(self) -> None:
        """End all workers. The actors come last, since they may be waiting for the others."""
        for learner in self.learners:
            self._backend.kill(learner)
        for shard in self.shards:
            self._backend.kill(shard)
        close_all(self._backend, [*filter(None, [self._evaluator]), *self.actors])

    def result(self, future: Future[Result], doing: str, seconds: float | None = None) -> Result:
        """Wait for one call, but not for ever."""
        return self.results([future], doing, seconds)[0]

    def results(
        self, futures: list[Future[Result]], doing: str, seconds: float | None = None
    ) -> list[Result]:
        """Wait for all calls, but not for ever, and not for the others once one has failed."""
        seconds = seconds or self._config.stall_seconds
        deadline = clock.now() + seconds
        values: dict[Future[Result], Result] = {}
        while waiting := [future for future in futures if future not in values]:
            if clock.now() > deadline:
                raise TimedOutError(f"{doing} stalled: no answer in {seconds:g} s")
            values |= {each: each.result() for each in self._backend.wait(waiting, timeout=0.25)}
        return [values[future] for future in futures]

    def _ask_learners(
        self,
        doing: str,
        ask: Callable[[Handle[LearnerWorker]], Future[Result]],
        seconds: float | None = None,
    ) -> list[Result]:
        return self.results([ask(learner) for learner in self.learners], doing, seconds)

    def _join_learners(self) -> None:
        doing = "joining the learners"
        addresses = self._ask_learners(doing, self._backend.address_of)
        rendezvous: Rendezvous
        if self._backend.is_cluster:
            opening = self.learners[0].call(LearnerWorker.open_rendezvous, addresses[0])
            rendezvous = addresses[0], self.result(opening, doing)
        else:  # a TCP store would ask a name server about the loopback address
            rendezvous = str(scratch_folder() / "learners")
        joining = [
            learner.call(LearnerWorker.join, rendezvous, _COLLECTIVE_SECONDS, address)
            for learner, address in zip(self.learners, addresses, strict=True)
        ]
        self.results(joining, doing)

    def _spawn_shard(self, index: int, incarnation: int) -> Handle[Shard]:
        assert self._table is not None
        snapshot = plugins.find_snapshot(self._config.code)
        seed = self._seed("shard", index, incarnation)
        build = partial(
            make_shard, snapshot, self._table, self._plan.rows_per_shard, seed, incarnation
        )
        homes = self._plan.homes  # batches are far more bytes than segments
        claim = replace(self._plan.shard_claim, node=homes[index % len(homes)])
        return self._backend.spawn(f"shard-{index}.{incarnation}", build, claim)

    def _spawn_learner(self, rank: int, incarnation: int, claims: bool) -> Handle[LearnerWorker]:
        plan = self._plan
        job = LearnerJob(
            config=self._config,
            spec=self._experiment.spec,
            seed=self._seed("learner", incarnation),
            device=plan.device,
            threads=plan.learner_threads,
            rank=rank,
            learners=len(plan.homes),
            shards=list(self.shards),
            rows_per_shard=plan.rows_per_shard,
            dataset=self._data.dataset,
            prepared=self._experiment.prepared.value,
            initial=self._experiment.initial,
        )
        cpus = plan.learner_claim.cpus if claims else 0
        claim = replace(plan.learner_claim, node=plan.homes[rank], cpus=cpus)
        claim = replace(claim, sees_all_gpus=len(plan.homes) > 1)
        return self._backend.spawn(f"learner-{rank}.{incarnation}", job.start, claim)

    def _spawn_evaluator(self, incarnation: int) -> Handle[Evaluator]:
        config = self._config
        build = partial(Evaluator, config, partial(make_runner, config), self._plan.actor_threads)
        # It works seldom, so it holds no core of its own.
        return self._backend.spawn(f"evaluator-0.{incarnation}", build, Resources())

    def _spawn_actor(self, index: int, incarnation: int, claims: bool = True) -> Handle[Actor]:
        config, plan = self._config, self._plan
        streams, num_streams = plan.streams_of(index, config.envs_per_actor)
        # A run that goes back to a checkpoint must not record the same episodes again.
        since = [self._data.parts_recorded] if self._data.parts_recorded else []
        context = ActorContext(
            self._seed("actor", index, incarnation, *since),
            plan.actor_threads,
            streams,
            num_streams,
            width=plan.on_gpu.width,
        )
        if index < plan.on_gpu.count:
            context = self._on_gpu(context, self.learners[index % len(self.learners)])
        writer = self._table.writer(list(self.shards), context.num_streams) if self._table else None
        policy = partial(make_runner, config)
        build = partial(Actor, config, policy, writer, context, incarnation, self._data.record)
        claim = plan.claim_of(index)
        if not claims:
            claim = replace(claim, cpus=0)
        actor = self._backend.spawn(f"actor-{index}.{incarnation}", build, claim)
        if self._phase:
            self._tell_phase(actor, self._phase)
        return actor

    def _on_gpu(self, context: ActorContext, learner: Handle[LearnerWorker]) -> ActorContext:
        on_gpu = self._plan.on_gpu
        sharing = math.ceil(on_gpu.count / len(self.learners))
        return replace(
            context,
            device="cuda",
            gpu=None if self._config.inline else SharedGpu(partial(_gpu_of, learner), sharing),
            emulator_threads=on_gpu.emulator_threads,
            takes_turns=on_gpu.takes_turns,
        )

    def _tell_phase(self, actor: Handle[Actor], phase: Phase) -> None:
        """Where no phase is for recording, `--record` takes the episodes of all."""
        records = phase.records or not self._has_recording_phase
        actor.call(Actor.begin_phase, records, phase.feeds_table)  # before any later call of ours

    def _restore_shards(self, indices: Sequence[int], checkpoint: Checkpoint) -> None:
        """With fewer shards than the checkpoint has, each takes over several."""
        if not checkpoint.has_replay:
            return
        saved = checkpoint.manifest.config
        resumable = saved.keys() & set(self._config.marked(Mark.RESUMABLE))
        then = self._config.model_copy(update={name: saved[name] for name in resumable})
        table = fed_table(make_phases(then, self._experiment.spec))
        count = then.shards or 1
        saved_rows = table.saved_rows() // count if table else 0
        for index in indices:
            shard = self.shards[index]
            sources = range(index, count, len(self.shards))
            with checkpoint.loading():
                for source in sources:
                    for name in checkpoint.manifest.files:
                        if name.startswith(f"replay-{source}-"):
                            piece = checkpoint.read(name)
                            loading = shard.call(Shard.load_piece, piece, saved_rows, len(sources))
                            self.result(loading, f"loading {name}")
                    self.result(shard.call(Shard.finish_loading), "restoring the replay")

    def _new_incarnation(self) -> int:
        self._counters.incarnation += 1
        return self._counters.incarnation - 1

    def _seed(self, purpose: str, *indices: int) -> int:
        return seeds.derive(self._config.seed, purpose, *indices)


def _gpu_of(learner: Handle[LearnerWorker]) -> GpuAddress:
    return learner.call(LearnerWorker.gpu).result()


def _copying_seconds(dataset: DatasetRef | None) -> float:
    return sum(dataset.sizes.values()) / _COPIED_BYTES_PER_SECOND if dataset else 0
