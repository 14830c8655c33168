"""One worker calls another in the same way, whether that is a Ray actor or a local object."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from playfield.replay.common.errors import WorkerLostError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)
Worker_co = TypeVar("Worker_co", covariant=True)


class Worker:
    """A worker is a plain object that a backend runs, perhaps in a process of its own."""

    def ping(self) -> None:
        """Do nothing. The answer shows that the worker has started, and is still there."""

    def status_line(self) -> str:
        """Return a few words on the worker's state, for its log in the Ray dashboard."""
        return ""

    def close(self) -> None:
        """Release what the end of the process would not, such as an env's files."""


class Future(Protocol[Result_co]):
    """A future is a call that has been started."""

    def result(self) -> Result_co:
        """Wait for the call, then return its value or raise its error."""


class Handle(Protocol[Worker_co]):
    """A handle is the way to call one worker."""

    def call(
        self,
        method: Callable[Concatenate[Worker_co, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        """Start a call, as in `handle.call(Actor.collect, request)`.

        The worker runs its own method of that name. One caller's calls run in order.
        """


def unless_lost(future: Future[Result]) -> Result | None:
    """Return the result, or None from a shard that is gone. The driver will replace it."""
    try:
        return future.result()
    except WorkerLostError:
        return None
