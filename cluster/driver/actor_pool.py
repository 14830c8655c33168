"""The driver's side of the actors: who is ready, whose turn it is, and who must be replaced."""

from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

from playfield.actors.actor import Collected
from playfield.cluster.driver.pending_calls import PendingCalls
from playfield.cluster.driver.shutdown import EXIT_PATIENCE_SECONDS
from playfield.cluster.driver.workers import MAX_LOSSES_IN_A_ROW, START_SECONDS, Workers
from playfield.cluster.metrics.monitor import Monitor
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.limiters import CALLS_IN_FLIGHT, RateLimiter, RolloutRequest
from playfield.replay.common import clock
from playfield.replay.common.errors import PlayfieldError, WorkerLostError
from playfield.replay.common.handle import Future, Handle


class ActorPool:
    """An actor gets work only once it has answered. One that no machine has room for simply stays
    unstarted, until a node joins."""

    def __init__(
        self,
        workers: Workers,
        limiter: RateLimiter,
        counters: Counters,
        monitor: Monitor,
        patience: float,
    ) -> None:
        self._workers, self._limiter, self._counters, self._monitor = (
            workers,
            limiter,
            counters,
            monitor,
        )
        self._patience = patience
        self._ready: dict[
            int, PendingCalls[RolloutRequest]
        ] = {}  # who has waited longest comes first
        self._starting: dict[Future, int] = {}
        self._stragglers: list[int] = []  # who did not answer in time for the last save
        self._losses = Counter[int]()
        self._manned = clock.now()  # when there last was a ready actor
        for index in range(len(workers.actors)):
            self._greet(index)

    def __len__(self) -> int:
        return len(self._ready)

    def _greet(self, index: int) -> None:
        self._starting[self._workers.actors[index].call("__str__")] = index

    def hand_out(self, weights: Any) -> None:
        # Idle actors come first, and take turns. Otherwise a slow learner would leave all the work
        # to the first few, with their exploration rates and their shard.
        for depth in range(CALLS_IN_FLIGHT):
            for index in [each for each, lane in self._ready.items() if len(lane.calls) == depth]:
                if (order := self._limiter.order(self._counters)) is None:
                    return
                version = self._counters.weights_version
                request = (order.rows, version, weights, order.sequence, order.segments)
                lane = self._ready[index] = self._ready.pop(index)
                lane.send(self._workers.actors[index].call("collect", *request), order)

    def orders(self) -> list[Future]:
        return [future for lane in self._ready.values() for future in lane.calls]

    def greetings(self) -> list[Future]:
        return list(self._starting)

    @property
    def has_stragglers(self) -> bool:
        return bool(self._stragglers)

    def started(self) -> list[Handle]:
        return [self._workers.actors[index] for index in (*self._ready, *self._stragglers)]

    def take_in(self, done: Container[Future], ending: bool = False) -> Iterator[Collected]:
        """A run that is `ending` replaces no actor, and waits only briefly for a silent one."""
        for lane in self._ready.values() if ending else ():
            lane.patience = min(self._patience, EXIT_PATIENCE_SECONDS)
        for index, lane in list(self._ready.items()):
            try:
                for order, collected in lane.take(done):
                    self._limiter.delivered(order)
                    self._losses[index] = 0
                    yield collected
            except WorkerLostError as error:
                for order in self._ready.pop(index).calls.values():
                    self._limiter.lost(order)
                if ending:
                    self._stragglers.append(index)
                else:
                    self._replace(index, error)
        if ending:
            self._starting.clear()
        for future in [each for each in self._starting if each in done]:
            index = self._starting.pop(future)
            try:
                future.result()
                self._ready[index] = PendingCalls(f"actor-{index}", self._patience)
            except WorkerLostError as error:
                self._replace(index, error)
        if self._ready or not self._starting:
            self._manned = clock.now()
        elif clock.now() - self._manned > START_SECONDS:
            raise PlayfieldError(f"no actor has started in {START_SECONDS} s")

    def _replace(self, index: int, error: WorkerLostError) -> None:
        self._losses[index] += 1
        if self._losses[index] >= MAX_LOSSES_IN_A_ROW:
            raise PlayfieldError(f"{error} ({MAX_LOSSES_IN_A_ROW} times in a row)") from error
        self._workers.replace_actor(index, last=not self._ready)
        self._greet(index)
        self._counters.actor_restarts += 1
        self._monitor.say(f"{error}; starting another")
