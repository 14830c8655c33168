"""A run goes through its phases in rounds, until the budget is spent."""

import math
from collections.abc import Mapping, Sequence

from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.composed import Config
from playfield.learners.core.limiters import RateLimiter, Scope
from playfield.learners.core.phase import Phase


class PhaseSchedule:
    """The schedule knows the present phase. The counters hold its number and where it began, so a
    checkpoint may fall anywhere."""

    def __init__(
        self,
        config: Config,
        phases: Sequence[Phase],
        actors: int,
        done: Counters,
        most_updates_per_call: Mapping[str, int] | None = None,
        width: int = 1,
    ) -> None:
        """`most_updates_per_call` names the phases whose updates are slow. An actor has `width`
        times `envs_per_actor` envs."""
        self._config = config
        self._phases = phases
        self._first_actors = self._actors = actors
        self._width = width
        self._most_updates = most_updates_per_call or {}
        self.has_rounds = len(phases) > 1
        self._enter(done)

    @property
    def limiter(self) -> RateLimiter:
        """Return the present phase's rate limiter."""
        return self.phase.limiter

    def resize(self, actors: int) -> None:
        """Keep this many actors at work, in this phase and the later ones."""
        self._actors = actors
        self.limiter.resize(actors)

    def advance(self, done: Counters) -> bool:
        """Move on if the present phase is over and the run is not. Return whether it did."""
        if not self.limiter.finished(done) or self.finished(done):
            return False
        done.phase += 1
        self._skip_to_next_phase(done)
        done.phase_start = getattr(done, self._phase_at(done).limiter.counts)
        self._enter(done)
        return True

    def finished(self, done: Counters) -> bool:
        """Tell whether the budget is spent, and the work that it paid for is done."""
        config = self._config
        if done.seconds >= 60 * (config.minutes or math.inf):
            return True
        return config.position(done) >= (config.steps or math.inf) and self.limiter.finished(done)

    def metrics(self, done: Counters, learner: Mapping[str, float]) -> dict[str, float]:
        """Return figures about the pace and the round, for the run's metrics."""
        metrics = self.limiter.metrics(done, learner)
        if self.has_rounds:
            metrics["round"] = 1 + done.phase // len(self._phases)
        return metrics

    def _phase_at(self, done: Counters) -> Phase:
        return self._phases[done.phase % len(self._phases)]

    def _skip_to_next_phase(self, done: Counters) -> None:
        while done.phase < len(self._phases) and not self._phase_at(done).in_first_round:
            done.phase += 1

    def _enter(self, done: Counters) -> None:
        config = self._config
        self._skip_to_next_phase(done)
        self.phase = phase = self._phase_at(done)
        ends = {"env_steps": math.inf, "updates": math.inf, "episodes": math.inf}
        if config.steps:
            ends["updates" if config.offline else "env_steps"] = config.steps
        if phase.length:
            counter = phase.limiter.counts
            ends[counter] = min(ends[counter], done.phase_start + phase.length)
        per_call = config.publish_every_updates
        scope = Scope(
            actors=self._first_actors,  # which a warm-up may depend on
            envs_per_actor=config.envs_per_actor * self._width,
            segment_steps=config.segment_steps,
            publish_every_updates=per_call,
            updates_per_call=min(per_call, self._most_updates.get(phase.name, per_call)),
            last_step=ends["env_steps"],
            last_update=ends["updates"],
            last_episode=ends["episodes"],
            width=self._width,
        )
        phase.limiter.begin(scope, done)
        phase.limiter.resize(self._actors)
