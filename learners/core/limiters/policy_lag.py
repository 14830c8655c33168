"""This limiter paces on-policy learning from a queue."""

from typing_extensions import override

from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.limiters.base import (
    RateLimiter,
    RolloutRequest,
    Scope,
    segments_per_request,
)
from playfield.replay.queue import QueueTable
from playfield.replay.table import Table


class PolicyLagLimiter(RateLimiter):
    """This limiter bounds how old the weights that played a rollout may be.

    Each rollout has a sequence number, and they are trained on in that order. A number is issued
    only when its update is at most the queue's `max_lag_updates` past the newest weights, so the
    bound holds however slow any actor is.
    """

    def __init__(self, queue: QueueTable) -> None:
        super().__init__()
        self._queue = queue
        self._lost: list[RolloutRequest] = []
        self.max_unpublished = queue.max_lag_updates // 4  # each takes room from the actors

    @override
    def suits(self, table: Table | None) -> bool:
        return table == self._queue

    @override
    def suits_width(self, width: int) -> bool:
        return self._queue.rollouts_per_update % width == 0

    @override
    def steps_per_update(self) -> float:
        envs = self._scope.envs_per_actor / self._scope.width
        return envs * self._queue.rollouts_per_update * self._queue.rollout_steps

    @override
    def begin(self, scope: Scope, done: Counters) -> None:
        super().begin(scope, done)
        # The numbers go on from this phase's last round, as the queue's do.
        self._first_update = done.updates - self._next_sequence // self._queue.rollouts_per_update

    @override
    def next_request(self, done: Counters) -> RolloutRequest | None:
        if self._lost:
            return self._lost.pop(0)
        queue = self._queue
        count = self._rollouts_per_request()
        to_whole_batch = -self._next_sequence % queue.rollouts_per_update
        if self._steps_requested(done) >= self._scope.last_step:
            count = min(count, to_whole_batch)
        trained = (done.updates - self._first_update) * queue.rollouts_per_update
        published = trained - self.unpublished * queue.rollouts_per_update
        if self._next_sequence + count > published + queue.window:
            # Waiting for room is better than a short request, unless the learner waits for this.
            learner_waits = self._next_sequence < trained + queue.rollouts_per_update
            count = to_whole_batch if learner_waits else 0
        if count == 0:
            return None
        in_a_row = count // self._scope.width
        return self._issue(in_a_row * queue.rollout_steps, rollouts=in_a_row)

    def _rollouts_per_request(self) -> int:
        """Long requests save calls, but every actor and the learner must be able to hold one."""
        scope, queue = self._scope, self._queue
        rows = scope.segment_steps * segments_per_request(scope.actors)
        longest = min(rows // queue.rollout_steps, queue.window // (scope.actors + 1))
        return max(1, longest // scope.width) * scope.width

    @override
    def lost(self, request: RolloutRequest) -> None:
        self._lost.append(request)

    @override
    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        arrived = min((request.sequence for request in self._open), default=self._next_sequence)
        earned = self._first_update + arrived // self._queue.rollouts_per_update
        return min(earned - done.updates - updates_in_flight, self._scope.updates_per_call)

    @override
    def _collected_all(self, done: Counters) -> bool:
        ends_a_batch = self._next_sequence % self._queue.rollouts_per_update == 0
        return super()._collected_all(done) and ends_a_batch
