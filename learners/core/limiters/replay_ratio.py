"""This limiter paces off-policy learning from a replay."""

import math
from collections.abc import Mapping

from typing_extensions import override

from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.limiters.base import (
    CALLS_IN_FLIGHT,
    RateLimiter,
    RolloutRequest,
    Scope,
    segments_per_request,
)
from playfield.replay.common.errors import InputError
from playfield.replay.table import ReplayTable, Table


class ReplayRatioLimiter(RateLimiter):
    """This limiter holds the replay ratio: the learner gets only the updates that collected steps
    have paid for."""

    max_unpublished = math.inf

    def __init__(self, replay: ReplayTable, replay_ratio: float, warmup_steps: int) -> None:
        """`replay_ratio` is the number of samples to train on for each new step."""
        super().__init__()
        if replay.capacity < warmup_steps:
            raise InputError(
                f"capacity = {replay.capacity:,} cannot hold warmup_steps = {warmup_steps:,}"
            )
        self._replay = replay
        self._steps_per_update = replay.batch_steps / replay_ratio
        self.warmup = warmup_steps
        self._has_begun = False
        self._other_updates = 0  # of other phases, which this one's steps do not pay for

    @override
    def suits(self, table: Table | None) -> bool:
        return table == self._replay

    @override
    def suits_width(self, width: int) -> bool:
        return True

    @override
    def steps_per_update(self) -> float:
        return self._steps_per_update

    @override
    def begin(self, scope: Scope, done: Counters) -> None:
        super().begin(scope, done)
        envs = scope.actors * scope.envs_per_actor
        # A step is an item only once its future has arrived.
        self.warmup = max(self.warmup, envs * self._replay.reach)
        if done.phase > 0:
            self._leave_out_other_phases(done)
        self._has_begun = True
        self.resize(scope.actors)

    @override
    def resize(self, actors: int) -> None:
        super().resize(actors)
        scope = self._scope
        # What is requested must fit the replay, or it could be overwritten before any is drawn.
        one_segment_each = actors * scope.envs_per_actor * scope.segment_steps
        fitting = self._replay.capacity // (CALLS_IN_FLIGHT * one_segment_each)
        self._segments = max(1, min(segments_per_request(scope.actors), fitting))
        # Actors may lead the learner by just enough for every worker to have a call queued.
        one_learner_call = scope.publish_every_updates * self._steps_per_update
        self.lead = CALLS_IN_FLIGHT * (one_learner_call + one_segment_each * self._segments)

    @override
    def next_request(self, done: Counters) -> RolloutRequest | None:
        scope = self._scope
        steps = self._steps_requested(done)
        rows = scope.segment_steps * self._segments
        if scope.last_step < math.inf:
            rows = min(rows, math.ceil((scope.last_step - steps) / scope.envs_per_actor))
        segments = max(1, rows // scope.segment_steps)
        rows = min(rows, segments * scope.segment_steps)
        if rows <= 0 or steps + rows * scope.envs_per_actor > self._spent(done) + self.lead:
            return None
        return self._issue(rows, segments=segments)

    @override
    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        earned = int(self._paying(done) / self._steps_per_update)
        owed = earned - self._own_updates(done) - updates_in_flight
        if owed >= self._scope.updates_per_call:
            return self._scope.updates_per_call
        return max(owed, 0) if self._collected_all(done) else 0

    @override
    def shard_replaced(self, done: Counters, saved: Counters | None) -> None:
        if saved is None or saved.env_steps < self._spent(saved):  # too little to learn from
            missing = self._steps_requested(done) + self.warmup - self._spent(done)
            done.refill_steps += max(0, round(missing))

    @override
    def metrics(self, done: Counters, learner: Mapping[str, float]) -> dict[str, float]:
        samples = self._own_updates(done) * self._replay.batch_steps
        return {
            "replay_ratio": samples / max(self._paying(done), 1),
            "replay_fill": learner.get("replay_items", 0) / self._replay.capacity,
        }

    def _leave_out_other_phases(self, done: Counters) -> None:
        """The counters cover the whole run, so a later phase starts with no updates owed."""
        if not self._has_begun and done.env_steps == done.phase_start:
            done.refill_steps = done.env_steps  # the replay may hold none of them, so it warms up
        earned = max(0, int(self._paying(done) / self._steps_per_update))
        self._other_updates = done.updates - earned

    def _own_updates(self, done: Counters) -> int:
        return max(0, done.updates - self._other_updates)

    def _paying(self, done: Counters) -> int:
        """Return the steps that pay for updates, which are all but those of warm-ups."""
        return done.env_steps - self.warmup - done.refill_steps

    def _spent(self, done: Counters) -> float:
        """Return the steps that warm-ups and the updates so far have used up."""
        return self.warmup + done.refill_steps + self._own_updates(done) * self._steps_per_update
