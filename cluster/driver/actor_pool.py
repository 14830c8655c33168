"""The driver keeps track of which actors are ready, whose turn it is, and who must be replaced."""

from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

from playfield.actors.actor import Actor, Collected
from playfield.cluster.driver.pending_calls import PendingCalls
from playfield.cluster.driver.phases import PhaseSchedule
from playfield.cluster.driver.shutdown import EXIT_PATIENCE_SECONDS
from playfield.cluster.driver.workers import MAX_LOSSES_IN_A_ROW, START_SECONDS, Workers
from playfield.cluster.metrics.monitor import Monitor
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.limiters import CALLS_IN_FLIGHT, RolloutRequest
from playfield.replay.common import clock
from playfield.replay.common.errors import PlayfieldError, WorkerLostError
from playfield.replay.common.handle import Future, Handle


class ActorPool:
    """An actor gets work only once it has answered. One that no machine has room for simply stays
    unstarted, until a node joins."""

    def __init__(
        self,
        workers: Workers,
        schedule: PhaseSchedule,
        counters: Counters,
        monitor: Monitor,
        patience: float,
    ) -> None:
        self._workers = workers
        self._schedule = schedule
        self._counters = counters
        self._monitor = monitor
        self._patience = patience
        # The actor that has waited longest comes first.
        self._ready: dict[int, PendingCalls[RolloutRequest, Collected]] = {}
        self._starting: dict[Future[None], int] = {}
        self._stragglers: list[int] = []  # who did not answer in time for the last save
        self._losses = Counter[int]()
        self._last_had_an_actor = clock.now()
        for index in range(len(workers.actors)):
            self._ping(index)

    def __len__(self) -> int:
        return len(self._ready)

    @property
    def has_stragglers(self) -> bool:
        """Tell whether an actor may still be working on a request that was given up on."""
        return bool(self._stragglers)

    def grow_to(self, count: int) -> int:
        """Start actors until there are this many, and return the number that were added."""
        added = range(len(self._workers.actors), count)
        for index in added:
            self._workers.add_actor()
            self._ping(index)
        return len(added)

    def hand_out(self, weights: Any, progress: float) -> None:
        """Send as many requests as the rate limiter allows, each with the newest weights."""
        # Idle actors come first, and take turns. Otherwise a slow learner would leave all the work
        # to the first few, with their exploration rates and their shard.
        for depth in range(CALLS_IN_FLIGHT):
            for index in [each for each, pending in self._ready.items() if len(pending) == depth]:
                request = self._schedule.limiter.next_request(self._counters)
                if request is None:
                    return
                future = self._workers.actors[index].call(
                    Actor.collect,
                    request.rows,
                    self._counters.weights_version,
                    weights,
                    request.sequence,
                    request.segments,
                    progress,
                    request.sequence_step,
                )
                self._ready[index] = self._ready.pop(index)  # to the back of the line
                self._ready[index].add(future, request)

    def requests_in_flight(self) -> list[Future[Any]]:
        """Return the calls that collect steps."""
        return [future for pending in self._ready.values() for future in pending.calls]

    def pings_in_flight(self) -> list[Future[Any]]:
        """Return the calls whose answers will show that an actor has started."""
        return list(self._starting)

    def started(self) -> list[Handle[Actor]]:
        """Return the actors that have answered at some time."""
        return [self._workers.actors[index] for index in (*self._ready, *self._stragglers)]

    def take_in(self, done: Container[Future[Any]], ending: bool = False) -> Iterator[Collected]:
        """Yield what has arrived, and replace lost actors. A run that is `ending` replaces none,
        and waits only briefly for a silent one."""
        limiter = self._schedule.limiter
        for index, pending in list(self._ready.items()):
            if ending:
                pending.patience = min(self._patience, EXIT_PATIENCE_SECONDS)
            try:
                for request, collected in pending.take(done):
                    limiter.delivered(request)
                    self._losses[index] = 0
                    yield collected
            except WorkerLostError as error:
                for request in self._ready.pop(index).calls.values():
                    limiter.lost(request)
                if ending:
                    self._stragglers.append(index)
                else:
                    self._replace(index, error)
        if ending:
            self._starting.clear()
        self._admit_started(done)

    def _admit_started(self, done: Container[Future[Any]]) -> None:
        for future in [each for each in self._starting if each in done]:
            index = self._starting.pop(future)
            try:
                future.result()
                self._ready[index] = PendingCalls(f"actor-{index}", self._patience)
            except WorkerLostError as error:
                self._replace(index, error)
        if self._ready or not self._starting:
            self._last_had_an_actor = clock.now()
        elif clock.now() - self._last_had_an_actor > START_SECONDS:
            raise PlayfieldError(f"no actor has started in {START_SECONDS} s")

    def _ping(self, index: int) -> None:
        self._starting[self._workers.actors[index].call(Actor.ping)] = index

    def _replace(self, index: int, error: WorkerLostError) -> None:
        self._losses[index] += 1
        if self._losses[index] >= MAX_LOSSES_IN_A_ROW:
            raise PlayfieldError(f"{error} ({MAX_LOSSES_IN_A_ROW} times in a row)") from error
        self._workers.replace_actor(index, last=not self._ready)
        self._ping(index)
        self._counters.actor_restarts += 1
        self._monitor.say(f"{error}; starting another")
