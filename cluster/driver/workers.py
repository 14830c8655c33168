"""The workers of one run: starting them, and moving their state to and from a checkpoint."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from playfield.actors import seeds
from playfield.actors.actor import Actor
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.evaluation import Evaluator
from playfield.actors.interfaces import ActorContext, Weights
from playfield.cluster.backends.backend import Backend, Resources
from playfield.cluster.backends.sharing import dataset_ref
from playfield.cluster.driver.placement import Plan
from playfield.cluster.driver.shutdown import close_all
from playfield.learners.core.algorithm import Phase
from playfield.learners.core.checkpoint import Arrays, Checkpoint, Counters
from playfield.learners.core.config.build import build_config, completed
from playfield.learners.core.config.sections import RunConfig
from playfield.learners.core.registry import ALGORITHMS
from playfield.learners.styles.teacher import Teacher
from playfield.replay.common import clock
from playfield.replay.common.errors import InputError, PlayfieldError, WorkerLostError
from playfield.replay.common.handle import Future, Handle
from playfield.replay.common.stores import DatasetRef, Store, scratch_folder
from playfield.replay.table import Table

if TYPE_CHECKING:
    from playfield.learners.core.data_parallel import Rendezvous
    from playfield.learners.core.worker import LearnerWorker

START_SECONDS = 300
# Learners never time each other out: only the driver can tell a stall from a pause.
_COLLECTIVE_SECONDS = 30 * 24 * 3600
_COPIED_BYTES_PER_SECOND = 5e6  # at the least
MAX_LOSSES_IN_A_ROW = 3  # of one worker, with no progress between them


class TimedOutError(PlayfieldError):
    """A worker did not answer a call that the driver was waiting for."""


class ShardLostError(WorkerLostError):
    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.index = index


@dataclass(frozen=True)
class Data:
    """What the run reads and writes, as a worker on any machine reaches it."""

    record_place: str | None = None
    record: Store | None = None
    dataset: DatasetRef | None = None
    teacher: Teacher | None = None
    parts_recorded: int = 0  # before this stretch of the run


class Workers:
    def __init__(
        self,
        backend: Backend,
        config: RunConfig,
        spec: EnvSpec,
        plan: Plan,
        counters: Counters,
        data: Data,
        again: bool = False,
    ) -> None:
        """When starting `again`, machines may be gone. The learners and one actor then claim no
        cores, so that they fit on whatever is left; a GPU is waited for as a node is."""
        self._backend, self._config, self._plan, self._counters = backend, config, plan, counters
        self._data, self._phase = data, cast(Phase | None, None)
        self.records = data.record is not None
        self._learner_seconds = max(START_SECONDS, again * 60 * config.wait_minutes)
        if data.dataset:
            self._learner_seconds += sum(data.dataset.sizes.values()) / _COPIED_BYTES_PER_SECOND
        algorithm = ALGORITHMS[config.algo]
        self._make_policy = partial(algorithm.policy, config)
        self._table = cast(Table, algorithm.table(config, spec, plan.shard_capacity))
        self._first = incarnation = self._new_incarnation()
        self.shards = [self._spawn_shard(i, incarnation) for i in range(plan.shards)]
        seed = self._seed("learner", incarnation)
        self.learners = [
            backend.spawn(
                f"learner-{rank}.{incarnation}",
                partial(_trainer, config, spec, plan, data.dataset, list(self.shards), seed, rank),
                replace(
                    plan.learner_claim, node=node, cpus=0 if again else plan.learner_claim.cpus
                ),
            )
            for rank, node in enumerate(plan.homes)
        ]
        self.actors = [
            self._spawn_actor(i, incarnation, i > 0 or not again) for i in range(plan.actors)
        ]
        self.evaluator = self._spawn_evaluator(incarnation)

    def wait_until_ready(self) -> str:
        """For all but the actors. Returns the learner's description of its device."""
        for handle in self.shards:
            self.result(handle.call("__str__"), "starting a shard", START_SECONDS)
        device = self._ask_learners(
            "starting the learner", "__str__", seconds=self._learner_seconds
        )[0]
        if len(precisions := set(self._ask_learners("starting the learner", "precision"))) > 1:
            raise InputError(
                f"the learners' devices would use {' and '.join(sorted(precisions))}, whose "
                "gradients cannot be mixed; choose one with --precision"
            )
        if self._data.teacher:
            self._ask_learners("loading the teacher", "consult", self._data.teacher)
        if len(self.learners) > 1:
            self._join_learners()
        # Asked for only now, so that they cannot take what the others need.
        waiting = range(len(self.actors), self._plan.max_actors)
        self.actors += [self._spawn_actor(i, self._first) for i in waiting]
        return str(device)

    def _join_learners(self) -> None:
        doing, patience = "joining the learners", _COLLECTIVE_SECONDS
        addresses = self._ask_learners(doing, "address")
        rendezvous: Rendezvous
        if self._backend.is_cluster:
            rendezvous = (
                addresses[0],
                self.result(self.learners[0].call("open", addresses[0]), doing),
            )
        else:  # a TCP store would ask a name server about the loopback address
            rendezvous = str(scratch_folder() / "learners")
        pairs = zip(self.learners, addresses, strict=True)
        self.results([each.call("join", rendezvous, patience, own) for each, own in pairs], doing)

    def wait_for_actors(self) -> None:
        """Those that there was room for, so that a bad env is known before training starts."""
        for handle in (*self.actors[: self._plan.actors], self.evaluator):
            with suppress(WorkerLostError):  # the driver will replace it
                self.result(handle.call("__str__"), "starting a worker", START_SECONDS)

    def replace_actor(self, index: int, last: bool) -> None:
        """The `last` one claims no core, since its machine may be gone and no other have any."""
        self._backend.kill(self.actors[index])
        self.actors[index] = self._spawn_actor(index, self._new_incarnation(), claims=not last)

    def replace_evaluator(self) -> None:
        self._backend.kill(self.evaluator)
        self.evaluator = self._spawn_evaluator(self._new_incarnation())

    def replace_shard(self, index: int, checkpoint: Checkpoint | None) -> None:
        self._backend.kill(self.shards[index])
        self.shards[index] = self._spawn_shard(index, self._new_incarnation())
        self.result(self.shards[index].call("__str__"), "starting a shard", START_SECONDS)
        if checkpoint:
            self._restore_shard(index, checkpoint)
        for user in (*self.actors, *self.learners):
            user.call("use_shards", list(self.shards))  # before any later call of ours

    def _spawn_shard(self, index: int, incarnation: int) -> Handle:
        build = partial(self._table.shard, self._seed("shard", index, incarnation), incarnation)
        homes = self._plan.homes  # batches are far more bytes than segments
        claim = replace(self._plan.shard_claim, node=homes[index % len(homes)])
        return self._backend.spawn(f"shard-{index}.{incarnation}", build, claim)

    def _spawn_evaluator(self, incarnation: int) -> Handle:
        build = partial(Evaluator, self._config, self._make_policy, self._plan.actor_threads)
        # It works seldom, so it holds no core of its own.
        return self._backend.spawn(f"evaluator-0.{incarnation}", build, Resources())

    def _spawn_actor(self, index: int, incarnation: int, claims: bool = True) -> Handle:
        config, plan = self._config, self._plan
        envs, place = config.envs_per_actor, plan.place_of(index)
        # A run that goes back to a checkpoint must not record the same games again.
        since = [self._data.parts_recorded] if self._data.parts_recorded else []
        context = ActorContext(
            self._seed("actor", index, incarnation, *since),
            plan.actor_threads,
            streams=range(place * envs, (place + 1) * envs),
            num_streams=plan.max_actors * envs,
        )
        table, record = (
            self._table.writer(list(self.shards), context.num_streams),
            self._data.record,
        )
        build = partial(Actor, config, self._make_policy, table, context, incarnation, record)
        claim = plan.actor_claim if claims else Resources()
        actor = self._backend.spawn(f"actor-{index}.{incarnation}", build, claim)
        if self._phase:
            actor.call("begin", self._phase.records)
        return actor

    def begin(self, phase: Phase) -> Weights:
        """No call may be in flight. Returns the weights for the actors."""
        self._phase, data, alone = phase, self._data, phase.offline
        for actor in () if alone else self.actors:
            actor.call("begin", phase.records)  # before any later call of ours
        assert data.record_place and data.record
        own = dataset_ref(data.record_place, data.record, grows=True)
        threads = self._plan.threads_alone if alone else self._plan.learner_threads
        seconds = START_SECONDS + sum(own.sizes.values()) / _COPIED_BYTES_PER_SECOND
        call = "begin", phase, threads, data.dataset, own
        return dict(self._ask_learners("starting a phase", *call, seconds=seconds)[0])

    def _new_incarnation(self) -> int:
        self._counters.incarnation += 1
        return self._counters.incarnation - 1

    def _seed(self, purpose: str, *indices: int) -> int:
        return seeds.derive(self._config.seed, purpose, *indices)

    def result(self, future: Future, doing: str, seconds: float | None = None) -> Any:
        return self.results([future], doing, seconds)[0]

    def results(self, futures: list[Future], doing: str, seconds: float | None = None) -> list[Any]:
        """Wait, but not for ever, and not for the others once one has failed."""
        seconds = seconds or self._config.stall_seconds
        deadline, values = clock.now() + seconds, dict[Future, Any]()
        while waiting := [future for future in futures if future not in values]:
            if clock.now() > deadline:
                raise TimedOutError(f"{doing} stalled: no answer in {seconds:g} s")
            values |= {each: each.result() for each in self._backend.wait(waiting, timeout=0.25)}
        return [values[future] for future in futures]

    def _ask_learners(self, doing: str, *call: Any, seconds: float | None = None) -> list[Any]:
        return self.results([learner.call(*call) for learner in self.learners], doing, seconds)

    def assess(self) -> dict[str, float]:
        return dict(self.result(self.learners[0].call("assess"), "scoring the held-out data"))

    def label_more(self) -> list[dict[str, Any]]:
        return list(self.result(self.learners[0].call("label_more"), "labelling the episodes"))

    def seal_shards(self) -> None:
        """Have the shards take no more steps, since an actor may still send some during a save."""
        for shard in self.shards:
            shard.call("seal")  # before any later call of ours

    def flush(self) -> None:
        """Wait until the shards have all that the learners sent them."""
        self._ask_learners("saving the learner", "flush")

    def save(self, with_replay: bool = True) -> Iterator[tuple[str, Arrays]]:
        """The files of a checkpoint, one in memory at a time. No other call may be in flight."""
        weights, state = self.result(self.learners[0].call("save"), "saving the learner")
        yield "weights", weights
        yield "learner", state
        for i, shard in enumerate(self.shards if with_replay else ()):
            try:
                for piece in range(self.result(shard.call("num_pieces"), "saving the replay")):
                    arrays = self.result(shard.call("save_piece", piece), "saving the replay")
                    yield f"replay-{i}-{piece}", arrays
            except (WorkerLostError, TimedOutError) as error:
                raise ShardLostError(i, error) from error

    def restore_learner(self, checkpoint: Checkpoint) -> Weights:
        weights = checkpoint.read("weights")
        with checkpoint.loading():
            state = checkpoint.read("learner")
            self._ask_learners("restoring the learner", "restore", weights, state)
        return weights

    def _restore_shard(self, index: int, checkpoint: Checkpoint) -> None:
        """With fewer shards than the checkpoint has, each takes over several."""
        if not checkpoint.has_replay:
            return
        saved, shard = build_config(completed(checkpoint.manifest.config)), self.shards[index]
        count = saved.shards or 1
        sources = range(index, count, len(self.shards))
        share = saved.model_dump().get("capacity", 0) // count, len(sources)
        with checkpoint.loading():
            for source in sources:
                for name in checkpoint.manifest.files:
                    if name.startswith(f"replay-{source}-"):
                        call = shard.call("load_piece", checkpoint.read(name), *share)
                        self.result(call, f"loading {name}")
                self.result(shard.call("finish_loading"), "restoring the replay")

    def restore(self, checkpoint: Checkpoint) -> Weights:
        for index in range(len(self.shards)):
            self._restore_shard(index, checkpoint)
        return self.restore_learner(checkpoint)

    def close(self) -> None:
        for handle in (*self.learners, *self.shards):  # actors may be waiting for them
            self._backend.kill(handle)
        close_all(self._backend, [self.evaluator, *self.actors])


def _trainer(
    config: RunConfig,
    spec: EnvSpec,
    plan: Plan,
    dataset: DatasetRef | None,
    shards: list[Handle],
    seed: int,
    rank: int,
) -> "LearnerWorker":
    from playfield.learners.core.data_parallel import DataParallel
    from playfield.learners.core.device import set_up
    from playfield.learners.core.worker import LearnerWorker

    algorithm = ALGORITHMS[config.algo]
    if dataset:
        config = config.model_copy(update={"dataset": str(dataset.local_path())})
    compute = set_up(plan.device, config.precision, plan.learner_threads)
    compute = replace(compute, parallel=DataParallel(rank, config.learners))
    reader = algorithm.table(config, spec, plan.shard_capacity).reader(shards, seed, rank)
    return LearnerWorker(algorithm.learner(config, spec, compute, seed), compute, reader, spec.obs)
