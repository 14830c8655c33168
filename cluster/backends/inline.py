"""Inline, the workers are objects in the driver's own process."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from typing_extensions import override

from playfield.cluster.backends.backend import AnyWorker, Backend, Resources, this_machine
from playfield.cluster.backends.signals import is_main_thread
from playfield.cluster.metrics.loggers import Logger
from playfield.replay.common import clock
from playfield.replay.common.errors import WorkerLostError
from playfield.replay.common.handle import Future, Handle

_ALARM = signal.SIGUSR2  # an env may have its own use for SIGALRM
_CHECK_SECONDS = 0.5


class _Abandoned(KeyboardInterrupt):
    """Unwinds a call that is stuck. An env is unlikely to catch it."""


@dataclass(eq=False)
class Done:
    """This call has already returned a value, or raised an error."""

    value: Any
    error: Exception | None = None

    def result(self) -> Any:
        """Return the value, or raise the error."""
        if self.error is not None:
            raise self.error
        return self.value


@dataclass
class _Call:
    plays: bool
    began: float


class _UnderWay(threading.local):
    """Each thread's calls that have not returned, the innermost last."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []


_under_way = _UnderWay()


@dataclass(eq=False)
class InlineHandle:
    """This handle calls its worker at once. One that `plays` has envs, which may get stuck."""

    worker: Any
    plays: bool = False
    _abandoned: bool = False

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run the call to its end, unless its env gets stuck."""
        name = method.__name__
        _under_way.calls.append(_Call(self.plays, clock.now()))
        try:
            if not self._abandoned or name == "finish_recording":  # it then steps no env
                return Done(getattr(self.worker, name)(*args, **kwargs))
        except Exception as error:
            return Done(None, error)
        except _Abandoned:
            self._abandoned = True
        finally:
            _under_way.calls.pop()
        return Done(None, WorkerLostError("an env did not answer in time"))


class InlineBackend(Backend):
    """Each call runs at once, in this thread. The order of events then depends on nothing but the
    driver's counters, which makes a run repeatable."""

    is_cluster = False

    @override
    def nodes(self) -> list[Resources]:
        import torch

        return [this_machine(torch.cuda.device_count())]

    @override
    def spawn(
        self, name: str, build: Callable[[], AnyWorker], claim: Resources
    ) -> Handle[AnyWorker]:
        return InlineHandle(build(), plays=name.startswith(("actor", "evaluator", "recorder")))

    @override
    def workers_are_ready(self) -> None:
        """Nothing was put off."""

    @override
    def address_of(self, handle: Handle[Any]) -> Future[str]:
        return Done("127.0.0.1")

    @override
    def wait(self, futures: Sequence[Future[Any]], timeout: float) -> list[Future[Any]]:
        return list(futures)

    @override
    def put(self, value: Any) -> Any:
        return value

    def kill(self, handle: Handle[Any]) -> None:
        """There is no process to end."""

    @override
    def logger(self, run: str) -> Logger:
        return Logger()  # nothing monitors this process

    @contextmanager
    def watching(self, patience: Callable[[], float]) -> Iterator[None]:
        """A signal is the only way into a call that the main thread is stuck in."""
        if not is_main_thread() or signal.getsignal(_ALARM) != signal.SIG_DFL:
            yield
            return
        over = threading.Event()
        stuck_thread = threading.get_ident()
        calls = _under_way.calls

        def is_overdue() -> bool:
            innermost = calls[-1:]  # a copy, since the other thread may return meanwhile
            return any(call.plays and clock.now() - call.began > patience() for call in innermost)

        def watch() -> None:
            while not over.wait(_CHECK_SECONDS):
                if is_overdue():
                    overdue[:] = calls[-1:]
                    signal.pthread_kill(stuck_thread, _ALARM)

        def abandon(*_: object) -> None:
            if calls and calls[-1:] == overdue:  # it may have returned since
                raise _Abandoned

        overdue: list[_Call] = []
        handler = signal.signal(_ALARM, abandon)
        watchdog = threading.Thread(target=watch, daemon=True)
        watchdog.start()
        try:
            yield
        finally:
            over.set()
            watchdog.join()
            signal.signal(_ALARM, handler)
