"""A run is made of phases, in each of which the learner reads one table at one pace."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from playfield.learners.core.limiters import RateLimiter
from playfield.replay.common.errors import InputError
from playfield.replay.table import Table


@dataclass(frozen=True)
class Cost:
    """A cost is a rough measure of a phase's learning, from which the runtime chooses the learner's
    threads and the actors to start with. A wrong figure costs only speed."""

    samples_per_step: float = 1  # trained on, for each step that the actors collect
    samples_per_update: int = 256
    samples_per_second: float = 3_000  # of one CPU thread


@dataclass(frozen=True)
class Phase:
    """A phase is one stretch of a run. With no table, the actors only record episodes for later
    phases."""

    name: str
    table: Table | None
    limiter: RateLimiter
    cost: Cost = field(default_factory=Cost)
    length: int | None = None  # in what the limiter counts; None lasts to the end of the budget
    in_first_round: bool = True

    @property
    def records(self) -> bool:
        """Tell whether the actors play for the run's own dataset, and nothing is learned."""
        return self.table is None

    @property
    def feeds_table(self) -> bool:
        """Tell whether the actors send their steps to the table."""
        return self.table is not None and self.table.takes_steps

    @property
    def has_actors(self) -> bool:
        """Tell whether the actors play."""
        return self.records or self.feeds_table


def fed_table(phases: Sequence[Phase]) -> Table | None:
    """Return the table that the actors write to, if there is one."""
    return next((phase.table for phase in phases if phase.feeds_table), None)


def check_phases(phases: Sequence[Phase], offline: bool) -> None:
    """Refuse phases that the runtime could not run, or that would never end."""
    if not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise InputError("an algorithm's phases() should return a list of one Phase or more")
    if any(phase.feeds_table and phase.table != fed_table(phases) for phase in phases):
        raise InputError("the phases in which actors feed a table should all have the same one")
    if offline == any(phase.has_actors for phase in phases):
        raise InputError("an algorithm needs an OfflineConfig if, and only if, it has no actors")
    if len({phase.name for phase in phases}) < len(phases):
        raise InputError("each phase should have a name of its own")
    if not any(phase.table for phase in phases):
        raise InputError("no phase has a table to learn from")
    for phase in phases:
        if phase.length is not None and phase.length < 1:
            raise InputError(f"the length of the phase {phase.name!r} should be at least 1")
        if phase.length is None and not (offline or phase.has_actors):
            raise InputError(f"the phase {phase.name!r} has no actors, so it needs a length")
        if not phase.limiter.suits(phase.table):
            limiter = type(phase.limiter).__name__
            table = type(phase.table).__name__
            raise InputError(f"in the phase {phase.name!r}, {limiter} cannot pace a {table}")
    if not any(phase.in_first_round for phase in phases):
        raise InputError("at least one phase should be in the first round")
