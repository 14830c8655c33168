"""The workers of one run: starting them, and moving their state to and from a checkpoint."""

import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from actors import seeds
from actors.evaluation import Evaluator
from actors.interfaces import EnvSpec, Seat, Weights
from actors.rollout import Actor
from cluster.backend import Backend, Resources
from cluster.placement import Plan
from learners.checkpoint import Arrays, Checkpoint, Counters
from learners.config import RunConfig
from learners.registry import ALGORITHMS
from replay.errors import PlayfieldError
from replay.handle import Future, Handle
from replay.table import Table

if TYPE_CHECKING:
    from learners.trainer import Trainer

START_SECONDS = 300


class Workers:
    def __init__(
        self, backend: Backend, config: RunConfig, spec: EnvSpec, plan: Plan, counters: Counters
    ) -> None:
        self._backend, self._config, self._plan, self._counters = backend, config, plan, counters
        algorithm = ALGORITHMS[config.algo]
        self._make_policy = partial(algorithm.policy, config)
        incarnation = self._new_incarnation()
        self._table = table = algorithm.table(config, spec, plan.shard_capacity)
        self.shards = [
            backend.spawn(
                f"shard-{i}",
                partial(table.shard, self._seed("shard", i, incarnation), incarnation),
                plan.shard_claim,
            )
            for i in range(plan.shards)
        ]
        seed = self._seed("learner", incarnation)
        build_trainer = partial(_build_trainer, config, spec, plan, table, self.shards, seed)
        self.learner = backend.spawn("learner", build_trainer, plan.learner_claim)
        self.actors = [self._spawn_actor(i, incarnation) for i in range(plan.actors)]
        self.evaluator = self._spawn_evaluator(incarnation)

    def wait_until_ready(self) -> str:
        """Returns the learner's description of its device."""
        for handle in (*self.shards, *self.actors, self.evaluator):
            self.result(handle.call("__str__"), "starting a worker", START_SECONDS)
        return str(self.result(self.learner.call("__str__"), "starting the learner", START_SECONDS))

    def replace_actor(self, index: int) -> None:
        self._backend.kill(self.actors[index])
        self.actors[index] = self._spawn_actor(index, self._new_incarnation())

    def replace_evaluator(self) -> None:
        self._backend.kill(self.evaluator)
        self.evaluator = self._spawn_evaluator(self._new_incarnation())

    def _spawn_evaluator(self, incarnation: int) -> Handle:
        build = partial(Evaluator, self._config, self._make_policy, self._plan.actor_threads)
        # It works seldom, so it holds no core of its own.
        return self._backend.spawn(f"evaluator-0.{incarnation}", build, Resources())

    def _spawn_actor(self, index: int, incarnation: int) -> Handle:
        config, plan = self._config, self._plan
        envs = config.envs_per_actor
        seat = Seat(
            self._seed("actor", index, incarnation),
            plan.actor_threads,
            streams=range(index * envs, (index + 1) * envs),
            num_streams=plan.actors * envs,
        )
        table = self._table.writer(self.shards, seat.num_streams)
        build = partial(Actor, config, self._make_policy, table, seat, incarnation, config.record)
        return self._backend.spawn(f"actor-{index}.{incarnation}", build, plan.actor_claim)

    def _new_incarnation(self) -> int:
        self._counters.incarnation += 1
        return self._counters.incarnation - 1

    def _seed(self, purpose: str, *indices: int) -> int:
        return seeds.derive(self._config.seed, purpose, *indices)

    def result(self, future: Future, doing: str, seconds: float | None = None) -> Any:
        """Wait for one call, but not for ever."""
        seconds = seconds or self._config.stall_seconds
        deadline = time.monotonic() + seconds
        while not self._backend.wait([future], timeout=0.25):
            if time.monotonic() > deadline:
                raise PlayfieldError(f"{doing} stalled: no answer in {seconds:g} s")
        return future.result()

    def assess(self) -> dict[str, float]:
        return dict(self.result(self.learner.call("assess"), "scoring the held-out data"))

    def save(self) -> Iterator[tuple[str, Arrays]]:
        """The files of a checkpoint, one in memory at a time. No other call may be in flight."""
        weights, state = self.result(self.learner.call("save"), "saving the learner")
        yield "weights", weights
        yield "learner", state
        for i, shard in enumerate(self.shards):
            for piece in range(self.result(shard.call("num_pieces"), "saving the replay")):
                arrays = self.result(shard.call("save_piece", piece), "saving the replay")
                yield f"replay-{i}-{piece}", arrays

    def restore_learner(self, checkpoint: Checkpoint) -> Weights:
        weights = checkpoint.read("weights")
        restoring = self.learner.call("restore", weights, checkpoint.read("learner"))
        self.result(restoring, "restoring the learner")
        return weights

    def restore(self, checkpoint: Checkpoint) -> Weights:
        for i, shard in enumerate(self.shards):
            for name in checkpoint.manifest.files:
                if name.startswith(f"replay-{i}-"):
                    self.result(shard.call("load_piece", checkpoint.read(name)), f"loading {name}")
            self.result(shard.call("finish_loading"), "restoring the replay")
        return self.restore_learner(checkpoint)

    def close(self) -> None:
        close_all(self._backend, [self.evaluator, *self.actors])


def close_all(backend: Backend, players: list[Handle]) -> None:
    """Let envs release what they hold."""
    deadline = time.monotonic() + 5
    for closing in [player.call("close") for player in players]:
        backend.wait([closing], timeout=max(0, deadline - time.monotonic()))


def _build_trainer(
    config: RunConfig, spec: EnvSpec, plan: Plan, table: Table, shards: list[Handle], seed: int
) -> "Trainer":
    from learners.compute import set_up
    from learners.trainer import Trainer

    algorithm = ALGORITHMS[config.algo]
    compute = set_up(plan.device, config.precision, plan.learner_threads)
    learner = algorithm.learner(config, spec, compute, seed)
    return Trainer(learner, compute, table.reader(shards, seed), spec.obs)
