"""Workers as objects in the driver's own process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.backend import Resources, this_machine
from replay.errors import WorkerLostError
from replay.handle import Future, Handle


class _Abandoned(BaseException):
    """Unwinds a call that is stuck. An env cannot catch it by accident."""


@dataclass(eq=False)
class Done:
    """A call that has returned a value, or raised an error."""

    value: Any
    error: Exception | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


@dataclass
class _Call:
    plays: bool
    reminded: bool = False


_calls: list[_Call] = []  # that are under way, the innermost last


@dataclass(eq=False)
class InlineHandle:
    """Calls a worker at once. One that `plays` has envs, which may get stuck."""

    worker: Any
    plays: bool = False
    _abandoned: bool = False

    def call(self, method: str, *args: Any) -> Future:
        _calls.append(_Call(self.plays))
        try:
            if not self._abandoned or method == "finish_recording":  # which then steps no env
                return Done(getattr(self.worker, method)(*args))
        except Exception as error:
            return Done(None, error)
        except _Abandoned:
            self._abandoned = True
        finally:
            _calls.pop()
        return Done(None, WorkerLostError("an env did not answer in time"))


class InlineBackend:
    """Each call runs at once, in this thread. The order of events then depends on nothing but the
    driver's counters, which makes a run repeatable."""

    is_cluster = False

    def nodes(self) -> list[Resources]:
        import torch

        return [this_machine(torch.cuda.device_count())]

    def spawn(self, name: str, build: Callable[[], object], claim: Resources) -> Handle:
        return InlineHandle(build(), plays=name.startswith(("actor", "evaluator", "recorder")))

    def wait(self, futures: Sequence[Future], timeout: float) -> list[Future]:
        return list(futures)

    def put(self, value: Any) -> Any:
        return value

    def kill(self, handle: Handle) -> None:
        """There is no process to end."""

    def report(self, run: str, metrics: Mapping[str, float]) -> None:
        """Nothing monitors this process."""

    def remind(self) -> None:
        """Abandon a call to a worker with envs, if it was also running at the last reminder."""
        if _calls and _calls[-1].plays:
            if _calls[-1].reminded:
                raise _Abandoned
            _calls[-1].reminded = True
