"""The pace of a whole run: one throughout, or rounds of phases that each have their own."""

from collections.abc import Mapping

from playfield.learners.core.algorithm import DatasetNeeds, Needs, Phase, QueueNeeds, RoundsNeeds
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.sections import RunConfig
from playfield.learners.core.limiters import (
    OfflineLimiter,
    PolicyLagLimiter,
    RateLimiter,
    ReplayRatioLimiter,
    RolloutRequest,
    segments_per_request,
)


class RecordingLimiter(RateLimiter):
    """Nothing is learned, so actors never wait."""

    def __init__(self, config: RunConfig, actors: int, episodes: int) -> None:
        super().__init__(config)
        self._segments, self._episodes = segments_per_request(actors), episodes

    def order(self, done: Counters) -> RolloutRequest | None:
        if done.episodes >= self._episodes or self._steps_ordered(done) >= self._last_step:
            return None
        return self._issue(self._config.segment_steps * self._segments, 1, self._segments)

    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        return 0

    def finished(self, done: Counters) -> bool:
        return super().finished(done) or (done.episodes >= self._episodes and not self._open)


class RoundsPace(RateLimiter):
    """The counters hold the position: the number of the phase, and where it began."""

    def __init__(
        self,
        config: RunConfig,
        needs: RoundsNeeds,
        actors: int,
        start: Counters,
        most_updates: int | None,
    ) -> None:
        super().__init__(config, most_updates)
        self._needs, self._actors = needs, actors
        if not (start.env_steps or start.updates):
            start.phase = needs.first
        self._enter(start)

    def _enter(self, done: Counters) -> None:
        config, phases = self._config, self._needs.phases
        self.phase = phase = phases[done.phase % len(phases)]
        end = done.phase_start + phase.length
        self._inner: RateLimiter
        if phase.records:
            self._inner = RecordingLimiter(config, self._actors, end)
        elif phase.offline:
            self._inner = OfflineLimiter(config, self._per_call, end)
        else:
            self._inner = PolicyLagLimiter(
                config, self._needs, self._actors, done, end, self.next_sequence
            )

    def next_phase(self, done: Counters) -> Phase | None:
        if not self._inner.finished(done) or self.finished(done):
            return None
        if isinstance(self._inner, PolicyLagLimiter):  # the queue counts on
            self.next_sequence = self._inner.next_sequence
        done.phase += 1
        phases = self._needs.phases
        done.phase_start = getattr(done, phases[done.phase % len(phases)].unit)
        self._enter(done)
        return self.phase

    def order(self, done: Counters) -> RolloutRequest | None:
        return self._inner.order(done)

    def delivered(self, order: RolloutRequest) -> None:
        self._inner.delivered(order)

    def lost(self, order: RolloutRequest) -> None:
        self._inner.lost(order)

    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        return self._inner.updates_to_run(done, updates_in_flight)

    def metrics(self, done: Counters, learner: Mapping[str, float]) -> dict[str, float]:
        return {"round": 1 + done.phase // len(self._needs.phases)}

    def finished(self, done: Counters) -> bool:
        spent = done.env_steps >= self._last_step and self._inner.finished(done)
        return spent or self._out_of_time(done)


def make_pace(
    config: RunConfig, needs: Needs, actors: int, start: Counters, most_updates: int | None = None
) -> RateLimiter:
    if isinstance(needs, DatasetNeeds):
        return OfflineLimiter(config, most_updates, config.steps)
    if isinstance(needs, RoundsNeeds):
        return RoundsPace(config, needs, actors, start, most_updates)
    if isinstance(needs, QueueNeeds):
        return PolicyLagLimiter(config, needs, actors, start)
    return ReplayRatioLimiter(config, needs, actors, most_updates)
