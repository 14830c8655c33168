"""Every rate limiter decides from the work that is done and the work that is in flight."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from playfield.learners.core.checkpoint import Counters
from playfield.replay.table import Table

CALLS_IN_FLIGHT = 2  # for each worker: one running and one queued, so it never waits for the driver
ACTORS_PER_SEGMENT = 100  # that one core of the driver keeps busy with requests of one segment


class RolloutRequest(NamedTuple):
    """A request asks an actor for this many rows from each of its envs."""

    rows: int
    sequence: int  # its number, which a queue orders the rollouts by
    segments: int = 1  # the messages in which the table gets them
    sequence_step: int = 1  # between the numbers of the rollouts that a wide actor plays together


@dataclass(frozen=True)
class Scope:
    """A scope describes the workers of a phase, and says where it ends."""

    actors: int  # that are at work
    envs_per_actor: int  # over its whole width
    segment_steps: int
    publish_every_updates: int
    updates_per_call: int  # at most that many, and fewer where they are slow
    last_step: float = math.inf
    last_update: float = math.inf
    last_episode: float = math.inf
    width: int = 1  # the rollouts that one actor plays side by side


def segments_per_request(actors: int) -> int:
    """Return the length of a request, which grows with the actors so that the driver's requests a
    second do not."""
    return math.ceil(actors / ACTORS_PER_SEGMENT)


class RateLimiter:
    """This is the base of all rate limiters. By itself it hands out no work."""

    counts: ClassVar[Literal["env_steps", "updates", "episodes"]] = "env_steps"  # a phase's length
    warmup = 0  # steps before the first update
    max_unpublished: float = 0  # updates that the learner may keep from the actors, to save time
    unpublished = 0  # of those that are done, as the driver counts them

    def __init__(self) -> None:
        self._open: set[RolloutRequest] = set()
        self._next_sequence = 0

    def suits(self, table: Table | None) -> bool:
        """Tell whether this limiter can pace a phase with this table."""
        return True

    def suits_width(self, width: int) -> bool:
        """Tell whether an actor may play this many rollouts side by side."""
        return width == 1

    def steps_per_update(self) -> float:
        """Return the new steps that an update uses up. At 0, no actors are added for its sake."""
        return 0

    def begin(self, scope: Scope, done: Counters) -> None:
        """Start the phase, or go on with it after a resume. No call is in flight."""
        self._scope = scope
        self.unpublished = 0

    def resize(self, actors: int) -> None:
        """Keep this many actors at work from now on."""
        self._scope = replace(self._scope, actors=actors)

    def next_request(self, done: Counters) -> RolloutRequest | None:
        """Return the next request, now counted as open, or None if actors must wait."""
        return None

    def delivered(self, request: RolloutRequest) -> None:
        """Note that the table has a request's rows."""
        self._open.remove(request)

    def lost(self, request: RolloutRequest) -> None:
        """Note that a request's actor is gone, before or after the table got the rows."""
        self._open.remove(request)

    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        """Return the size of the learner's next call, or 0 if it must wait."""
        return 0

    def shard_replaced(self, done: Counters, saved: Counters | None) -> None:
        """Note that a shard now holds only what it did at `saved`, or nothing."""

    def metrics(self, done: Counters, learner: Mapping[str, float]) -> dict[str, float]:
        """Return figures about the pace, for the run's metrics."""
        return {}

    def finished(self, done: Counters) -> bool:
        """Tell whether the phase has done all of its work."""
        return self._collected_all(done) and not self.updates_to_run(done, 0)

    def _collected_all(self, done: Counters) -> bool:
        return done.env_steps >= self._scope.last_step and not self._open

    def _steps_requested(self, done: Counters) -> int:
        rows = sum(request.rows for request in self._open)
        return done.env_steps + rows * self._scope.envs_per_actor

    def _issue(self, rows: int, rollouts: int = 1, segments: int = 1) -> RolloutRequest:
        """`rollouts` are played one after another, in each part of the actor's width."""
        request = RolloutRequest(rows, self._next_sequence, segments, rollouts)
        self._open.add(request)
        self._next_sequence += rollouts * self._scope.width
        return request
