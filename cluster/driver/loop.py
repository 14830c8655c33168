"""The training loop hands out work at the right pace, takes in results, and saves at intervals."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from playfield.actors.actor import Collected
from playfield.actors.interfaces import Weights
from playfield.cluster.backends.backend import Backend
from playfield.cluster.driver.actor_pool import ActorPool
from playfield.cluster.driver.evaluations import Evaluations
from playfield.cluster.driver.every import Every
from playfield.cluster.driver.pending_calls import PendingCalls, StalledError
from playfield.cluster.driver.phases import PhaseSchedule
from playfield.cluster.driver.rescue import patiently
from playfield.cluster.driver.saver import Files, Saver
from playfield.cluster.driver.shutdown import EXIT_PATIENCE_SECONDS, finish_recording
from playfield.cluster.driver.speeds import ActorDemand
from playfield.cluster.driver.workers import (
    MAX_LOSSES_IN_A_ROW,
    ShardLostError,
    TimedOutError,
    Workers,
)
from playfield.cluster.metrics.monitor import Monitor
from playfield.cluster.run.folder import RunFolder
from playfield.learners.core.checkpoint import Checkpoint, Counters
from playfield.learners.core.config.composed import Config
from playfield.learners.core.limiters import CALLS_IN_FLIGHT
from playfield.learners.core.worker import LearnerWorker, Trained
from playfield.replay.common import clock
from playfield.replay.common.errors import LearnerError, PlayfieldError, WorkerLostError
from playfield.replay.common.handle import Future, Worker

PING_SECONDS = 1  # between calls that only ask whether a shard is there
SETTLED_SECONDS = 60  # a shard that lasts this long has not been lost "in a row"


class Driver:
    """The driver runs the loop. It replaces lost actors and shards, and raises when a learner is
    lost."""

    def __init__(
        self,
        config: Config,
        backend: Backend,
        workers: Workers,
        schedule: PhaseSchedule,
        counters: Counters,
        run: RunFolder,
        evaluations: Evaluations,
        monitor: Monitor,
        demand: ActorDemand | None = None,
        publish_seconds: float = 0,
    ) -> None:
        """Without a `demand`, the number of actors stays as it is."""
        self._demand = demand
        self._publish_seconds = publish_seconds
        self._publish_at = -math.inf
        self._withheld = 0  # updates that were asked for since the last call that publishes
        self._config = config
        self._backend = backend
        self._workers = workers
        self._schedule = schedule
        self._counters = counters
        self._run = run
        self._evaluations = evaluations
        self._monitor = monitor
        patience = config.stall_seconds
        shards = range(len(workers.shards))
        self._pool = ActorPool(workers, schedule, counters, monitor, patience)
        self._learners = [
            PendingCalls[int, Trained](f"learner-{rank}", patience)
            for rank in range(config.learners)
        ]
        # A silent shard holds up all who call it, so it must be found out before they are.
        self._shards = [
            PendingCalls[None, None](f"shard-{index}", patience / 2) for index in shards
        ]
        self._time_to_ping = Every(PING_SECONDS * (1 + len(shards) // 32), counters.seconds)
        self._shard_losses = Counter[int]()
        self._shard_started = dict.fromkeys(shards, counters.seconds)
        self._weights: Any = None  # until there are some, actors play with their own first ones
        self._interrupted: Callable[[], bool] = lambda: False
        self._failing = False
        self._last_fault = ""
        self._saver = Saver(config, counters, run, workers, evaluations, monitor)

    @property
    def actors(self) -> int:
        """Return the number of actors that have started."""
        return len(self._pool.started())

    def publish(self, weights: Weights) -> None:
        """Make these the weights that go with every later request to an actor."""
        self._weights = self._backend.put(weights)
        self._counters.weights_version += 1
        self._schedule.limiter.unpublished = 0

    def train(
        self, interrupted: Callable[[], bool], is_enough: Callable[[], bool] = lambda: False
    ) -> Checkpoint:
        """Run until the budget is spent or it `is_enough`, and return the final checkpoint. A run
        that is `interrupted` does no more than it must to save."""
        self._interrupted = interrupted
        try:
            self._loop(is_enough)
            if interrupted():
                self._monitor.say("Saving")
            self._saver.finish()
        except BaseException as error:
            self._saver.leave(error)
            raise
        final = patiently(self._save)
        self._finish_recording(interrupted)
        if not interrupted():
            self._monitor.validated(self._workers.validate())
        return final

    def _loop(self, is_enough: Callable[[], bool]) -> None:
        counters, schedule = self._counters, self._schedule
        self._origin = clock.now() - counters.seconds
        if schedule.has_rounds:
            self._begin_phase()
        while not (self._interrupted() or is_enough() or schedule.finished(counters)):
            last_phase = schedule.phase
            if schedule.advance(counters):
                self._monitor.log()
                if not last_phase.has_actors:
                    self._monitor.validated(self._workers.validate())
                self._begin_phase()
            if self._saver.is_due():
                self._saver.begin(self._snapshot())
                self._monitor.validated(self._workers.validate())
            self._follow_speeds()
            self._add_points()
            if not self._evaluations.is_behind:
                self._hand_out()
            self._take_in()

    def _finish_recording(self, hurry: Callable[[], bool]) -> None:
        actors = self._pool.started() if self._workers.records else []
        if silent := finish_recording(self._backend, actors, self._config.stall_seconds, hurry):
            self._monitor.say(f"{silent} actor(s) did not answer, so their last episodes are lost")

    def wind_down(self, save: Callable[[], None]) -> None:
        """After an error, count the work that is still in flight, `save` if there is anything new,
        and keep the episodes in play. Further errors are most likely the first one again."""
        self._failing = True
        deadline = clock.now() + 2 * EXIT_PATIENCE_SECONDS
        for shard in self._shards:
            shard.calls.clear()
        while self._work() and clock.now() < deadline:
            with suppress(Exception):
                self._take_in()
        # Of several learners, one that is still busy waits for another that has failed.
        is_stuck = len(self._learners) > 1 and self._learners[0].calls
        if not (self._saver.has_saved_all or is_stuck):
            self._workers.seal_shards()
            save()
        with suppress(Exception):
            self._add_points()
            self._monitor.log()
            self._finish_recording(lambda: True)

    def _begin_phase(self) -> None:
        self._monitor.phase = self._schedule.phase.name
        self.publish(self._workers.begin_phase(self._schedule.phase))

    def _follow_speeds(self) -> None:
        """Start the actors that the learner needs. Any surplus stays, and all work less often."""
        demand = self._demand
        if demand is None or not demand.measure(self._counters.seconds):
            return
        if added := self._pool.grow_to(demand.actors):
            self._monitor.say(f"The learner can use {demand.actors} actors; starting {added} more")
        self._schedule.resize(min(demand.actors, max(len(self._pool), 1)))

    def _should_publish(self, updates: int) -> bool:
        """Tell whether a call of this many updates is to bring new weights. A GPU's calls are so
        short that copying the weights out after each would take much of its time."""
        self._withheld += updates
        now = self._counters.seconds
        if now < self._publish_at and self._withheld <= self._schedule.limiter.max_unpublished:
            return False
        self._withheld = 0
        self._publish_at = now + self._publish_seconds
        return True

    def _add_points(self) -> None:
        self._evaluations.add_points(self._counters, sum(self._learners[0].calls.values()))

    def _hand_out(self) -> None:
        counters, limiter = self._counters, self._schedule.limiter
        progress = self._config.schedule_progress(counters)
        self._pool.hand_out(self._weights, progress)
        # Every rank gets the same calls, and the first reports for all.
        first = self._learners[0]
        while len(first) < CALLS_IN_FLIGHT and not self._interrupted():
            in_flight = sum(first.calls.values())
            updates = limiter.updates_to_run(counters, in_flight)
            if self._config.offline:  # its points are counted in updates
                before_point = self._evaluations.next_point - counters.updates - in_flight
                updates = int(min(updates, before_point))
            if not updates:
                break
            is_due = self._schedule.phase.has_actors and self._should_publish(updates)
            for pending, learner in zip(self._learners, self._workers.learners, strict=True):
                publish = is_due and pending is first
                pending.add(learner.call(LearnerWorker.train, updates, progress, publish), updates)

    def _work(self) -> list[Future[Any]]:
        return [
            *(future for pending in self._learners for future in pending.calls),
            *self._pool.requests_in_flight(),
        ]

    def _take_in(self) -> None:
        if self._time_to_ping(self._counters.seconds) and not self._failing:
            for shard, handle in zip(self._shards, self._workers.shards, strict=True):
                if not shard.calls:
                    shard.add(handle.call(Worker.ping), None)
        pings = [future for pending in self._shards for future in pending.calls]
        futures = self._work() + pings + self._pool.pings_in_flight()
        if not self._failing:
            futures += self._evaluations.futures()
        done = set(self._backend.wait(futures, timeout=0.5))
        self._counters.seconds = clock.now() - self._origin
        for index, shard in enumerate(self._shards):
            try:
                shard.take(done)
            except WorkerLostError as error:
                self._replace_shard(index, error)
                return  # that took a while, so what is done has changed
        for pending in self._learners:
            try:
                results = pending.take(done)
            except StalledError as error:  # its own code is stuck, and would be again
                raise LearnerError(str(error)) from error
            for _, trained in results:
                self._monitor.say_once(trained.notices)
                if pending is self._learners[0]:
                    self._on_trained(trained)
        for collected in self._pool.take_in(done, self._failing or self._interrupted()):
            self._on_collected(collected)
        if not self._failing:
            self._evaluations.take_in(done)
        self._monitor.tick(self._config.progress(self._counters))

    def _on_trained(self, trained: Trained) -> None:
        self._counters.updates += trained.updates
        limiter = self._schedule.limiter
        limiter.unpublished += trained.updates
        if trained.weights is not None:
            self.publish(trained.weights)
        if self._demand and limiter.steps_per_update():
            self._demand.trained(trained.updates * limiter.steps_per_update(), trained.spent)
        metrics = trained.metrics | self._schedule.metrics(self._counters, trained.metrics)
        self._monitor.note("learner", trained.spent, metrics)

    def _on_collected(self, collected: Collected) -> None:
        counters = self._counters
        self._monitor.played(collected.episodes)
        counters.env_steps += collected.steps
        counters.episodes += len(collected.episodes)
        scores = counters.recent_scores + collected.scores
        counters.recent_scores = scores[-self._config.recent_games :]
        if lost := collected.lost_episodes:
            counters.lost_episodes += lost
            if collected.last_fault != self._last_fault:
                self._last_fault = collected.last_fault
                self._monitor.say(
                    f"{self._last_fault}; that env restarts, and its episode is dropped"
                )
        self._monitor.say_once(collected.notices)
        if self._demand and self._schedule.phase.feeds_table:
            self._demand.played(collected.steps, collected.spent)
        lag = counters.weights_version - collected.weights_version
        actors = max(len(self._pool), 1)
        metrics: dict[str, float] = {"weight_lag_versions": lag, "actors": actors}
        self._monitor.note("actor", collected.spent, metrics, among=actors)

    def _replace_shard(self, index: int, error: WorkerLostError) -> None:
        counters = self._counters
        self._workers.kill_shard(index)
        settled = counters.seconds - self._shard_started[index] > SETTLED_SECONDS
        self._shard_losses[index] = 1 if settled else self._shard_losses[index] + 1
        if self._shard_losses[index] >= MAX_LOSSES_IN_A_ROW:
            raise PlayfieldError(f"{error} ({MAX_LOSSES_IN_A_ROW} times in a row)") from error
        self._monitor.say(f"{error}; starting another")
        counters.shard_restarts += 1
        self._shard_started[index] = counters.seconds
        self._shards[index].calls.clear()
        self._saver.finish()  # which may prune the checkpoint that is now the latest
        try:
            saved = self._run.latest()
            self._workers.replace_shard(index, saved)
        except WorkerLostError as again:
            return self._replace_shard(index, again)
        except TimedOutError as late:  # which would otherwise pass for a silent learner
            raise PlayfieldError(str(late)) from late
        self._schedule.limiter.shard_replaced(
            counters, saved.manifest.counters if saved and saved.has_replay else None
        )

    def _save(self) -> Checkpoint:
        files = self._snapshot()
        try:
            return self._saver.save(files)
        except ShardLostError as error:
            self._replace_shard(error.index, error)
            return self._save()

    def _snapshot(self) -> Files:
        # With nothing in flight, the counters, the learner and the replay describe one moment.
        while self._work():
            self._take_in()
        self._add_points()
        if self._pool.has_stragglers:
            self._workers.seal_shards()
        self._workers.flush()
        self._evaluations.keep_unfinished()
        self._monitor.log()
        try:
            return self._workers.save()
        except ShardLostError as error:
            self._replace_shard(error.index, error)
            return self._snapshot()
