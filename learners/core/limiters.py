"""How far actors and the learner may run ahead of each other. Whichever is ahead waits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from playfield.learners.core.algorithm import Phase, QueueNeeds, ReplayNeeds
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.sections import RunConfig

CALLS_IN_FLIGHT = 2  # for each worker: one running and one queued, so it never waits for the driver
ACTORS_PER_SEGMENT = 100  # that one core of the driver keeps busy with orders of a single segment


class Every:
    """Fires once in each period of a value that rises in jumps, without drifting."""

    def __init__(self, period: float, start: float) -> None:
        self._period = period
        self._count = start // period

    def __call__(self, value: float) -> bool:
        before, self._count = self._count, value // self._period
        return self._count > before


class RolloutRequest(NamedTuple):
    """A request to an actor, for this many rows from each of its envs."""

    rows: int
    sequence: int
    segments: int = 1  # the messages in which the table gets them


def segments_per_request(actors: int) -> int:
    """Orders grow with the actors, so that the driver's orders a second do not."""
    return math.ceil(actors / ACTORS_PER_SEGMENT)


class RateLimiter(ABC):
    """Decides how much work may be handed out, from the work done and the work in flight."""

    warmup = 0
    phase: Phase | None = None

    def __init__(self, config: RunConfig, most_updates: int | None = None) -> None:
        self._config, self._last_step = config, config.steps or math.inf
        self._per_call = min(config.publish_every_updates, most_updates or 2**31)
        self._open: set[RolloutRequest] = set()
        self.next_sequence = 0  # the next unused one

    @abstractmethod
    def order(self, done: Counters) -> RolloutRequest | None:
        """The next order, now counted as open, or None if actors must wait."""

    def delivered(self, order: RolloutRequest) -> None:
        self._open.remove(order)

    def lost(self, order: RolloutRequest) -> None:
        """Its actor is gone, before or after the table got the rows."""
        self._open.remove(order)

    @abstractmethod
    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        """The size of the learner's next call, or 0 if it must wait."""

    def shard_replaced(self, done: Counters, saved: Counters | None) -> None:  # noqa: B027
        """It holds what it did at `saved`, or nothing."""

    def next_phase(self, done: Counters) -> Phase | None:
        """Move on to it, if the present one is over and the run is not."""
        return None

    def metrics(self, done: Counters, learner: Mapping[str, float]) -> dict[str, float]:
        return {}

    def finished(self, done: Counters) -> bool:
        return self._out_of_time(done) or (
            self._collected_all(done) and not self.updates_to_run(done, 0)
        )

    def _out_of_time(self, done: Counters) -> bool:
        return done.seconds >= 60 * (self._config.minutes or math.inf)

    def _collected_all(self, done: Counters) -> bool:
        return done.env_steps >= self._last_step and not self._open

    def _steps_ordered(self, done: Counters) -> int:
        rows = sum(order.rows for order in self._open)
        return done.env_steps + rows * self._config.envs_per_actor

    def _issue(self, rows: int, next_sequence: int, segments: int = 1) -> RolloutRequest:
        self._open.add(order := RolloutRequest(rows, self.next_sequence, segments))
        self.next_sequence += next_sequence
        return order


class ReplayRatioLimiter(RateLimiter):
    """Holds the replay ratio: the learner gets only updates that collected steps have paid for."""

    def __init__(
        self, config: RunConfig, needs: ReplayNeeds, actors: int, most_updates: int | None
    ) -> None:
        super().__init__(config, most_updates)
        # A step is an item only once its future has arrived.
        self.warmup = max(needs.warmup_steps, actors * config.envs_per_actor * needs.reach)
        self._needs = needs
        self._steps_per_update = needs.batch_size / needs.replay_ratio
        # What is on order must fit the replay, or it could be overwritten before any is drawn.
        one_each = actors * config.envs_per_actor * config.segment_steps
        fitting = needs.capacity // (CALLS_IN_FLIGHT * one_each)
        self._segments = max(1, min(segments_per_request(actors), fitting))
        # Actors may lead the learner by just enough for every worker to have a call queued.
        self.lead = CALLS_IN_FLIGHT * (
            config.publish_every_updates * self._steps_per_update + one_each * self._segments
        )

    def order(self, done: Counters) -> RolloutRequest | None:
        config, steps = self._config, self._steps_ordered(done)
        rows = config.segment_steps * self._segments
        if config.steps is not None:
            rows = min(rows, math.ceil((config.steps - steps) / config.envs_per_actor))
        segments = max(1, rows // config.segment_steps)
        rows = min(rows, segments * config.segment_steps)
        limit = self._spent(done) + self.lead
        fits = rows > 0 and steps + rows * config.envs_per_actor <= limit
        return self._issue(rows, 1, segments) if fits else None

    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        earned = int(self._paying(done) / self._steps_per_update)
        owed, full = earned - done.updates - updates_in_flight, self._per_call
        if owed >= full:
            return full
        return max(owed, 0) if self._collected_all(done) else 0

    def shard_replaced(self, done: Counters, saved: Counters | None) -> None:
        if saved is None or saved.env_steps < self._spent(saved):  # too little to learn from
            done.refill_steps += max(
                0, round(self._steps_ordered(done) + self.warmup - self._spent(done))
            )

    def metrics(self, done: Counters, learner: Mapping[str, float]) -> dict[str, float]:
        return {
            "replay_ratio": done.updates * self._needs.batch_size / max(self._paying(done), 1),
            "replay_fill": learner.get("replay_items", 0) / self._needs.capacity,
        }

    def _paying(self, done: Counters) -> int:
        return done.env_steps - self.warmup - done.refill_steps

    def _spent(self, done: Counters) -> float:
        """The steps that warm-ups and the updates so far have used up."""
        return self.warmup + done.refill_steps + done.updates * self._steps_per_update


class PolicyLagLimiter(RateLimiter):
    """Bounds the lag. Each rollout has a ticket, and they are trained on in that order. A ticket is
    issued only when its update is at most `max_lag_updates` past the newest weights, so the bound
    holds however slow any actor is."""

    def __init__(
        self,
        config: RunConfig,
        needs: QueueNeeds,
        actors: int,
        start: Counters,
        last_step: float = math.inf,
        first_ticket: int = 0,
    ) -> None:
        super().__init__(config)
        self._needs, self.next_sequence = needs, first_ticket
        self._last_step = min(self._last_step, last_step)
        self._first_update = start.updates - first_ticket // needs.rollouts_per_update
        self._lost: list[RolloutRequest] = []
        # Long orders save calls, but every actor and the learner must be able to hold one.
        rows = config.segment_steps * segments_per_request(actors)
        longest = min(rows // needs.rollout_steps, needs.window // (actors + 1))
        self._rollouts_per_order = max(1, longest)

    def order(self, done: Counters) -> RolloutRequest | None:
        if self._lost:
            return self._lost.pop(0)
        needs, count = self._needs, self._rollouts_per_order
        to_whole_batch = -self.next_sequence % needs.rollouts_per_update
        if self._steps_ordered(done) >= self._last_step:
            count = min(count, to_whole_batch)
        trained = (done.updates - self._first_update) * needs.rollouts_per_update
        if self.next_sequence + count > trained + needs.window:
            # Rather than a short order, wait for room; unless the learner waits for this one.
            count = (
                to_whole_batch if self.next_sequence < trained + needs.rollouts_per_update else 0
            )
        return self._issue(count * needs.rollout_steps, next_sequence=count) if count else None

    def lost(self, order: RolloutRequest) -> None:
        self._lost.append(order)

    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        arrived = min((order.sequence for order in self._open), default=self.next_sequence)
        earned = self._first_update + arrived // self._needs.rollouts_per_update
        return min(earned - done.updates - updates_in_flight, self._config.publish_every_updates)

    def _collected_all(self, done: Counters) -> bool:
        return (
            super()._collected_all(done)
            and self.next_sequence % self._needs.rollouts_per_update == 0
        )


class OfflineLimiter(RateLimiter):
    """There are no actors, so the learner never waits."""

    def __init__(
        self, config: RunConfig, most_updates: int | None, last_update: int | None
    ) -> None:
        super().__init__(config, most_updates)
        self._last_update = last_update or math.inf

    def _collected_all(self, done: Counters) -> bool:
        return done.updates >= self._last_update

    def order(self, done: Counters) -> None:
        return None

    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        left = self._last_update - done.updates - updates_in_flight
        return int(max(0, min(left, self._per_call)))
