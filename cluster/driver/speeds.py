"""The workers' measured speeds say how many actors it takes to keep the learner busy."""

import math
from collections import deque
from dataclasses import dataclass

from playfield.replay.common.stopwatch import Spent

MARGIN = 1.25  # a learner that waits costs more than an actor that does
WINDOW_SECONDS = 1  # at the least, for one measurement
WINDOW_CALLS = 2  # from each side, at the least


@dataclass
class _Work:
    """This is what one side has done since the last measurement."""

    calls: int = 0
    steps: float = 0
    seconds: float = 0

    def add(self, steps: float, spent: Spent) -> None:
        self.calls += 1
        self.steps += steps
        self.seconds += sum(spent.seconds.values())

    @property
    def is_enough(self) -> bool:
        return self.calls >= WINDOW_CALLS and self.steps > 0 and self.seconds > 0


class ActorDemand:
    """This keeps comparing an actor's speed with the learner's, since both change during a run.

    A speed counts only the time inside calls, so it does not depend on which side waits.
    """

    def __init__(self, actors: int, most: int) -> None:
        self.actors = actors  # that should be at work
        self._least = min(actors, 2)  # one of which plays while the other sends
        self._most = most
        self._wanted = deque[int](maxlen=2)
        self._played = _Work()
        self._trained = _Work()
        self._began = -math.inf

    def played(self, steps: int, spent: Spent) -> None:
        """Note one call to an actor."""
        self._played.add(steps, spent)

    def trained(self, steps: float, spent: Spent) -> None:
        """Note one call to the learner, which used up this many new steps."""
        self._trained.add(steps, spent)

    def measure(self, seconds: float) -> bool:
        """Bring `actors` up to date if a measurement is due at this time, and tell whether so."""
        played, trained = self._played, self._trained
        if seconds - self._began < WINDOW_SECONDS or not (played.is_enough and trained.is_enough):
            return False
        needed = (trained.steps / trained.seconds) / (played.steps / played.seconds)
        self._wanted.append(max(self._least, min(math.ceil(MARGIN * needed), self._most)))
        # Two measurements must agree, since one may span a pause, such as the capture of a graph.
        if len(self._wanted) == self._wanted.maxlen:
            self.actors = max(min(self._wanted), min(self.actors, max(self._wanted)))
        self._played = _Work()
        self._trained = _Work()
        self._began = seconds
        return True
