"""Ctrl-C and SIGTERM, which end a command alike."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_signals(*others: signal.Signals) -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM for the loop to act on. A third ends the wait: wrappers such as
    `make` and `timeout` can deliver one signal twice. `others` count too, unless ignored."""
    numbers = [*SIGNALS, *(each for each in others if signal.getsignal(each) != signal.SIG_IGN)]
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 2:
            raise KeyboardInterrupt(number)

    previous = [signal.signal(number, note) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)


def unwind_on_sigterm() -> None:
    """It then raises KeyboardInterrupt, as Ctrl-C does, but with its own number."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    signal.signal(signal.SIGTERM, interrupt)
