"""These limiters serve phases in which only one side works, so that nobody waits."""

from typing import ClassVar

from typing_extensions import override

from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.limiters.base import RateLimiter, RolloutRequest, segments_per_request
from playfield.replay.table import Table


class OfflineLimiter(RateLimiter):
    """The learner reads a dataset, and no actor plays."""

    counts: ClassVar = "updates"

    @override
    def suits(self, table: Table | None) -> bool:
        return table is not None and not table.takes_steps

    @override
    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        left = self._scope.last_update - done.updates - updates_in_flight
        return int(max(0, min(left, self._scope.updates_per_call)))

    @override
    def finished(self, done: Counters) -> bool:
        return done.updates >= self._scope.last_update


class RecordingLimiter(RateLimiter):
    """The actors record episodes, and nothing is learned."""

    counts: ClassVar = "episodes"

    @override
    def suits(self, table: Table | None) -> bool:
        return table is None

    @override
    def suits_width(self, width: int) -> bool:
        return True

    @override
    def next_request(self, done: Counters) -> RolloutRequest | None:
        scope = self._scope
        if done.episodes >= scope.last_episode or self._steps_requested(done) >= scope.last_step:
            return None
        segments = segments_per_request(scope.actors)
        return self._issue(scope.segment_steps * segments, segments=segments)

    @override
    def finished(self, done: Counters) -> bool:
        has_enough = done.episodes >= self._scope.last_episode and not self._open
        return has_enough or self._collected_all(done)
