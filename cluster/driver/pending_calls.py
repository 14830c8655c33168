"""A worker answers its calls in order, and is taken for lost if it stays silent."""

from collections.abc import Container
from itertools import takewhile
from typing import Any, Generic, TypeVar

from playfield.replay.common import clock
from playfield.replay.common.errors import WorkerLostError
from playfield.replay.common.handle import Future, Result

Work = TypeVar("Work")


class StalledError(WorkerLostError):
    """A worker is silent, though its process may be alive."""


class PendingCalls(Generic[Work, Result]):
    """These are the calls in flight to one worker, each with the work that it stands for."""

    def __init__(self, name: str, patience: float) -> None:
        self.calls: dict[Future[Result], Work] = {}
        self.name = name
        self.patience = patience  # seconds of silence to accept
        self._heard = 0.0

    def __len__(self) -> int:
        return len(self.calls)

    def add(self, future: Future[Result], work: Work) -> None:
        """Note a call that has been started."""
        if not self.calls:
            self._heard = clock.now()
        self.calls[future] = work

    def take(self, done: Container[Future[Any]]) -> list[tuple[Work, Result]]:
        """Return the results that have arrived. Raise WorkerLostError if it is dead or silent."""
        results = []
        for future in list(takewhile(done.__contains__, self.calls)):
            try:
                results.append((self.calls[future], future.result()))
            except Exception as error:
                if results:
                    break  # count what it finished; the next call raises again
                if not isinstance(error, WorkerLostError):  # it may still answer later calls
                    del self.calls[future]
                raise
            del self.calls[future]
            self._heard = clock.now()
        if self.calls and clock.now() - self._heard > self.patience:
            raise StalledError(f"{self.name} stalled: no answer in {self.patience:g} s")
        return results
