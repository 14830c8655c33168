"""A clock that stands still while this process is suspended, as by Ctrl-Z or a paused container.

Budgets and time-outs read it, so that a pause spends no minutes and is not taken for a stall.
"""

import threading
import time
from functools import cache

_TICK_SECONDS = 0.2
_PAUSE_SECONDS = 1  # with no tick for this long, the process was not running


class _Clock:
    """The clock ticks in a thread, and takes a long gap between ticks for a pause."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._paused = 0.0
        self._last = time.monotonic()
        self._worked = time.process_time()
        threading.Thread(target=self._tick, name="playfield-clock", daemon=True).start()

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self.read()

    def read(self) -> float:
        """Return monotonic seconds, less all pauses so far."""
        with self._lock:
            now = time.monotonic()
            worked = time.process_time()
            # A long call that holds Python's lock stops the ticks too, but it uses the processor.
            idle = (now - self._last) - (worked - self._worked)
            if idle > _PAUSE_SECONDS:
                self._paused += idle - _TICK_SECONDS
            self._last = now
            self._worked = worked
            return now - self._paused


_clock = cache(_Clock)


def now() -> float:
    """Return seconds since an arbitrary moment, without those of any pause."""
    return _clock().read()
