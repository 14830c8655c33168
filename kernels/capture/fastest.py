"""Which way of doing a job is fastest depends on the machine and on the data, so it is timed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import median
from typing import TypeVar

Result = TypeVar("Result")
_TURNS = 7  # of each way, in a trial
_CALLS_BETWEEN_TRIALS = 4_000
_shortcuts = ContextVar("shortcuts", default=True)


def may_take_shortcuts() -> bool:
    """Tell whether a layer may skip work that this batch's values make needless."""
    return _shortcuts.get()


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """Have every layer do all its work inside."""
    token = _shortcuts.set(False)
    try:
        yield
    finally:
        _shortcuts.reset(token)


class Fastest:
    """Now and then this gives two ways turns at real calls, and in between it uses the faster."""

    def __init__(self, timed: bool) -> None:
        """Unless it is `timed`, it always takes the first way."""
        self._timed = timed
        self._calls = 0
        self._seconds: tuple[list[float], list[float]] = [], []
        self.best = 0

    def __call__(self, *ways: Callable[[], Result]) -> Result:
        """Do the job once, in one of these ways."""
        turn = self._calls % _CALLS_BETWEEN_TRIALS
        self._calls += 1
        if not self._timed or turn >= 2 * _TURNS:
            return ways[self.best]()
        began = time.thread_time()  # which leaves out the time that other processes had the core
        result = ways[turn % 2]()
        self._seconds[turn % 2].append(time.thread_time() - began)
        if turn == 2 * _TURNS - 1:
            first, second = map(median, self._seconds)
            self.best = int(second < first)
            self._seconds = [], []
        return result
