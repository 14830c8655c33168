"""Four signals ask a command to stop, and all have the same effect."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

# Ctrl-C, `kill`, a terminal that was closed, and a scheduler's warning.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
Handler = Callable[[int, object], None]

_inherited: dict[int, Any] = {}  # the handlers that ours have replaced
_masks: list[set[Any]] = []  # of threads that are forking


class Interrupted(KeyboardInterrupt):
    """A signal, whose number is the argument, has stopped a run, and the run has been saved."""


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Put the present handlers back afterwards."""
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    inherited = dict(_inherited)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if is_main_thread() and signal.getsignal(number) != handler:
                signal.signal(number, handler)
        for added in _inherited.keys() - inherited.keys():
            del _inherited[added]


def is_main_thread() -> bool:
    """Tell whether this thread is the only one that Python lets handle signals."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _handling(handler: Handler) -> Iterator[None]:
    """Take over only the signals that would end the program. One that is ignored, as under `nohup`,
    stays ignored, and one that the host program handles stays its own."""
    with keeping_handlers():
        for number in SIGNALS:
            would_end = signal.getsignal(number) in (
                signal.SIG_DFL,
                signal.default_int_handler,
                _unwind,
            )
            if would_end and is_main_thread():
                _inherited.setdefault(number, signal.signal(number, handler))
        yield


def _unwind(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def unwinding_on_signals() -> AbstractContextManager[None]:
    """Make each signal raise KeyboardInterrupt with its own number."""
    return _handling(_unwind)


@contextmanager
def passing_on_signals() -> Iterator[None]:
    """Let a signal that was deferred for a save then end the host program, as it would have."""
    try:
        yield
    except KeyboardInterrupt as stop:
        number = stop.args[0] if stop.args else None
        if number in SIGNALS and signal.getsignal(number) == signal.SIG_DFL:
            signal.raise_signal(number)
        raise


def leave_signals_to_the_driver() -> None:
    """Keep this worker going, so that the driver can still save it. Unlike ignoring a signal, this
    does not pass on to the processes that an env starts."""
    for number in SIGNALS:
        _inherited[number] = signal.SIG_DFL
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect the signals for a loop to act on.

    A third Ctrl-C or SIGTERM ends the wait, since wrappers such as `make` can deliver one twice.
    The other two never do, because nobody is there to insist.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) + received.count(signal.SIGTERM) > 2:
            raise KeyboardInterrupt(number)

    with _handling(note):
        yield received


def _hold_signals() -> None:
    _masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS))


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop())


def _reset_in_child() -> None:
    for number, handler in _inherited.items():
        signal.signal(number, handler)
    _release_signals()


# A process that an env forks must still end when the env terminates it, even at once.
os.register_at_fork(
    before=_hold_signals, after_in_parent=_release_signals, after_in_child=_reset_in_child
)
