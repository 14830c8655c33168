"""The replay ratio: whichever side is ahead waits."""

import math

from learners.algorithm import Needs
from learners.checkpoint import Counters
from learners.config import RunConfig

CALLS_IN_FLIGHT = 2  # for each worker: one running and one queued, so it never waits for the driver


class Every:
    """Fires once in each period of a value that rises in jumps, without drifting."""

    def __init__(self, period: float, start: float) -> None:
        self._period = period
        self._count = start // period

    def __call__(self, value: float) -> bool:
        before, self._count = self._count, value // self._period
        return self._count > before


class Pace:
    """Decides how much work may be handed out, from the work done and the work in flight."""

    def __init__(self, config: RunConfig, needs: Needs, actors: int) -> None:
        self._config = config
        # A step is an item only once its future has arrived.
        self.warmup = max(needs.warmup_steps, actors * config.envs_per_actor * needs.reach)
        self._steps_per_update = needs.batch_size / needs.replay_ratio
        # Actors may lead the learner by just enough for every worker to have a call queued.
        self.lead = CALLS_IN_FLIGHT * (
            config.publish_every_updates * self._steps_per_update
            + actors * config.envs_per_actor * config.segment_steps
        )

    def rows_to_collect(self, done: Counters, steps_in_flight: int) -> int:
        """The length of the next segment, or 0 if actors must wait."""
        config, steps = self._config, done.env_steps + steps_in_flight
        rows = config.segment_steps
        if config.steps is not None:
            rows = min(rows, max(0, math.ceil((config.steps - steps) / config.envs_per_actor)))
        limit = self.warmup + done.updates * self._steps_per_update + self.lead
        return rows if steps + rows * config.envs_per_actor <= limit else 0

    def updates_to_run(self, done: Counters, updates_in_flight: int) -> int:
        """The size of the learner's next call, or 0 if it must wait."""
        earned = int((done.env_steps - self.warmup) / self._steps_per_update)
        owed, full = earned - done.updates - updates_in_flight, self._config.publish_every_updates
        if owed >= full:
            return full
        return max(owed, 0) if self._collected_all(done) else 0

    def progress(self, done: Counters) -> float:
        """The fraction used of whichever budget is nearer its end."""
        steps, minutes = self._config.steps or math.inf, self._config.minutes or math.inf
        return min(1.0, max(done.env_steps / steps, done.seconds / 60 / minutes))

    def finished(self, done: Counters) -> bool:
        out_of_time = done.seconds >= 60 * (self._config.minutes or math.inf)
        return out_of_time or (self._collected_all(done) and not self.updates_to_run(done, 0))

    def _collected_all(self, done: Counters) -> bool:
        return done.env_steps >= (self._config.steps or math.inf)
