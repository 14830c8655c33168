"""How one worker calls another, whether it is a Ray actor or an object in this process."""

from typing import Any, Protocol


class Future(Protocol):
    def result(self) -> Any:
        """Wait for the call, then return its value or raise its error."""


class Handle(Protocol):
    def call(self, method: str, *args: Any) -> Future:
        """Start a method call. One caller's calls run in the order they were made."""
