"""The calls in flight to one worker, which answers them in order."""

from collections.abc import Container
from itertools import takewhile
from typing import Any, Generic, TypeVar

from playfield.replay.common import clock
from playfield.replay.common.errors import WorkerLostError
from playfield.replay.common.handle import Future

Work = TypeVar("Work")


class StalledError(WorkerLostError):
    """A worker is silent, though its process may be alive."""


class PendingCalls(Generic[Work]):
    def __init__(self, name: str, patience: float) -> None:
        self.calls: dict[Future, Work] = {}
        self.name = name
        self.patience = patience  # seconds of silence to accept
        self._heard = 0.0

    def send(self, future: Future, work: Work) -> None:
        if not self.calls:
            self._heard = clock.now()
        self.calls[future] = work

    def take(self, done: Container[Future]) -> list[tuple[Work, Any]]:
        """The results that have arrived. Raises WorkerLostError if the worker is dead or silent."""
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
