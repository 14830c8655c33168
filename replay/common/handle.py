"""How one worker calls another, whether it is a Ray actor or an object in this process."""

from typing import Any, Protocol

from playfield.replay.common.errors import WorkerLostError


class Future(Protocol):
    def result(self) -> Any:
        """Wait for the call, then return its value or raise its error."""


class Handle(Protocol):
    def call(self, method: str, *args: Any) -> Future:
        """Start a method call. One caller's calls run in the order they were made."""


def unless_lost(future: Future) -> Any:
    """The result, or None from a shard that is gone. The driver will replace it."""
    try:
        return future.result()
    except WorkerLostError:
        return None
