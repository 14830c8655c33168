"""The training loop: hand out work at the right pace, take in results, save at intervals."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from actors.interfaces import Weights
from actors.rollout import Collected
from cluster.backend import Backend, WorkerLostError
from cluster.judge import Judge
from cluster.monitor import Monitor
from cluster.pace import CALLS_IN_FLIGHT, Every, Order, Pace
from cluster.run_folder import RunFolder
from cluster.workers import START_SECONDS, Workers
from learners.checkpoint import Checkpoint, Counters
from learners.config import RunConfig
from replay.errors import PlayfieldError
from replay.handle import Future

if TYPE_CHECKING:
    from learners.trainer import Trained

EXIT_PATIENCE_SECONDS = 10
MAX_LOSSES_IN_A_ROW = 3  # of one actor, with no segment between them
Work = TypeVar("Work")


class Lane(Generic[Work]):
    """The calls in flight to one worker, which answers them in order."""

    def __init__(self, patience: float) -> None:
        self.calls: dict[Future, Work] = {}
        self.patience = patience  # seconds of silence to accept
        self._heard = 0.0

    def send(self, future: Future, work: Work) -> None:
        if not self.calls:
            self._heard = time.monotonic()
        self.calls[future] = work

    def take(self, done: list[Future], name: str) -> list[tuple[Work, Any]]:
        """The results that have arrived. Raises WorkerLostError if the worker is dead or silent."""
        results = []
        for future in list(takewhile(done.__contains__, self.calls)):
            try:
                results.append((self.calls[future], future.result()))
            except WorkerLostError:
                if not results:
                    raise
                break  # count what it finished; the next call raises again
            del self.calls[future]
            self._heard = time.monotonic()
        if self.calls and time.monotonic() - self._heard > self.patience:
            raise WorkerLostError(f"{name} stalled: no answer in {self.patience:g} s")
        return results


class Driver:
    def __init__(
        self,
        config: RunConfig,
        backend: Backend,
        workers: Workers,
        pace: Pace,
        counters: Counters,
        run: RunFolder,
        judge: Judge,
        monitor: Monitor,
    ) -> None:
        self._config, self._backend, self._workers, self._pace = config, backend, workers, pace
        self._counters, self._run, self._judge, self._monitor = counters, run, judge, monitor
        self._learner = Lane[int](config.stall_seconds)
        self._patience = config.stall_seconds  # with actors
        self._actors = [Lane[Order](self._patience) for _ in workers.actors]
        self._turns = list(range(len(workers.actors)))  # who has waited longest comes first
        self._losses: dict[int, int] = defaultdict(int)
        self._weights: Any = None  # actors play at random until there are some

    def publish(self, weights: Weights) -> None:
        self._weights = self._backend.put(weights)
        self._counters.weights_version += 1

    def train(self, interrupted: Callable[[], bool]) -> Checkpoint:
        """Run until the budget is spent or `interrupted`, and return the final checkpoint."""
        counters = self._counters
        self._origin = time.monotonic() - counters.seconds
        time_to_save = Every(60 * self._config.save_every_minutes, counters.seconds)
        while not (interrupted() or self._pace.finished(counters)):
            if time_to_save(counters.seconds):
                checkpoint = self._save()
                self._monitor.assessed(self._workers.assess())
                if self._judge.checkpoint is None:
                    self._judge.start(checkpoint, film=False)
            self._hand_out()
            self._take_in()
        if interrupted():
            self._monitor.say("Saving")
            # Whoever sent the signal will not wait long for a stuck env.
            self._patience = min(self._patience, EXIT_PATIENCE_SECONDS)
            for lane in self._actors:
                lane.patience = self._patience
        final = self._save()
        if not interrupted():
            self._monitor.assessed(self._workers.assess())
        return final

    def _hand_out(self) -> None:
        counters, workers, pace = self._counters, self._workers, self._pace
        # Idle actors come first, and take turns. Otherwise a slow learner would leave all the work
        # to the first few, with their exploration rates and their shard.
        for depth in range(CALLS_IN_FLIGHT):
            for index in [each for each in self._turns if len(self._actors[each].calls) == depth]:
                if (order := pace.order(counters)) is None:
                    break
                request = (order.rows, counters.weights_version, self._weights, order.ticket)
                self._actors[index].send(workers.actors[index].call("collect", *request), order)
                self._turns.remove(index)
                self._turns.append(index)
        lane = self._learner
        while len(lane.calls) < CALLS_IN_FLIGHT and (
            updates := pace.updates_to_run(counters, sum(lane.calls.values()))
        ):
            arguments = (updates, pace.progress(counters), bool(self._actors))
            lane.send(workers.learner.call("train", *arguments), updates)

    def _futures(self) -> list[Future]:
        return [*self._learner.calls, *(future for lane in self._actors for future in lane.calls)]

    def _take_in(self) -> None:
        done = self._backend.wait(self._futures() + self._judge.futures(), timeout=0.5)
        for _, trained in self._learner.take(done, "the learner"):
            self._on_trained(trained)
        for index, lane in enumerate(self._actors):
            try:
                for order, collected in lane.take(done, f"actor-{index}"):
                    self._pace.delivered(order)
                    self._on_collected(collected)
                    self._losses[index], lane.patience = 0, self._patience
            except WorkerLostError as error:
                self._replace_actor(index, error)
        self._judge.take_in(done)
        self._tick()

    def _tick(self) -> None:
        self._counters.seconds = time.monotonic() - self._origin
        self._monitor.tick(self._pace.progress(self._counters))

    def _on_trained(self, trained: "Trained") -> None:
        self._counters.updates += trained.updates
        if trained.weights is not None:
            self.publish(trained.weights)
        self._monitor.note("learner", trained.busy_seconds, trained.metrics)

    def _on_collected(self, collected: Collected) -> None:
        counters = self._counters
        counters.env_steps += collected.steps
        counters.episodes += len(collected.scores)
        counters.recent_scores = (counters.recent_scores + collected.scores)[
            -self._config.recent_games :
        ]
        if lost := collected.lost_episodes:
            counters.lost_episodes += lost
            self._monitor.say(f"{lost} simulator(s) restarted; their games are not scored")
        lag = counters.weights_version - collected.weights_version
        busy = collected.busy_seconds / len(self._actors)
        self._monitor.note("actor", busy, {"weight_lag_versions": lag})

    def _replace_actor(self, index: int, error: WorkerLostError) -> None:
        self._losses[index] += 1
        if self._losses[index] >= MAX_LOSSES_IN_A_ROW:
            raise PlayfieldError(f"{error} ({MAX_LOSSES_IN_A_ROW} times in a row)") from error
        for order in self._actors[index].calls.values():
            self._pace.lost(order)
        self._workers.replace_actor(index)
        self._actors[index] = Lane(START_SECONDS)
        self._counters.actor_restarts += 1
        self._monitor.say(f"{error}; starting another")

    def _save(self) -> Checkpoint:
        # With nothing in flight, the counters, the learner and the replay describe one moment.
        while self._futures():
            self._take_in()
        self._monitor.log()
        checkpoint = self._run.save(self._config, self._counters, self._workers.save())
        self._run.prune(self._config.keep_checkpoints, spare=self._judge.checkpoint)
        return checkpoint
