"""A Ray actor wraps each worker, and writes the log that the dashboard shows for it."""

import os
import pickle
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

import ray

from playfield.cluster.backends.backend import spin_briefly
from playfield.cluster.backends.host_process import collect_garbage_lazily
from playfield.cluster.backends.signals import leave_signals_to_the_driver
from playfield.replay.common.handle import Worker
from playfield.replay.common.plugins import WORKING_FOLDER
from playfield.replay.common.text import without_secrets

LOG_SECONDS = 10


class RayActor:
    """It builds the worker itself, so the driver need not import what the worker does."""

    def __init__(
        self, name: str, build: bytes, cwd: str, home: str | None, logs_work: bool
    ) -> None:
        """`build` is still pickled, since unpickling it imports plug-ins, which may fail."""
        self._name = name
        self._logs_work = logs_work
        if home is not None:  # this is the run's own Ray
            os.environ["HOME"] = home  # only Ray's own processes keep the private one
            leave_signals_to_the_driver()
        os.environ[WORKING_FOLDER] = cwd
        spin_briefly()
        collect_garbage_lazily()
        self._error: Exception | None = None
        started = time.monotonic()
        try:
            self._worker: Worker = pickle.loads(build)()
            self._log(
                f"ready on {ray.util.get_node_ip_address()} in {time.monotonic() - started:.1f} s"
            )
        except Exception as error:  # raised from here, it would look like a lost process
            self._log(traceback.format_exc())
            self._error = error
        self._calls = Counter[str]()
        self._busy = 0.0
        self._logged = time.monotonic()
        self._log_seconds = 0  # the first call is logged at once, to show that the work has begun

    def __repr__(self) -> str:
        return self._name

    def address(self) -> str:
        """Return the IP address of this machine."""
        return str(ray.util.get_node_ip_address())

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run one of the worker's methods."""
        if self._error is not None:
            raise self._error
        started = time.monotonic()
        try:
            result = getattr(self._worker, method)(*args, **kwargs)
        except Exception:
            self._log(traceback.format_exc())
            raise
        if method != Worker.ping.__name__:
            self._count(method, started)
        return result

    def _count(self, method: str, started: float) -> None:
        now = time.monotonic()
        self._calls[method] += 1
        self._busy += now - started
        if (elapsed := now - self._logged) >= self._log_seconds:
            calls = ", ".join(f"{count} x {name}" for name, count in self._calls.items())
            work = f"{calls} in {elapsed:.0f} s, busy {self._busy / elapsed:.0%}"
            self._log("; ".join(filter(None, [work, self._worker.status_line()])))
            self._calls.clear()
            self._busy = 0.0
            self._logged = now
            self._log_seconds = LOG_SECONDS

    def _log(self, text: str) -> None:
        if not self._logs_work:
            return
        # The dashboard opens on stderr.
        with suppress(OSError):  # a full disk must not end the worker
            line = without_secrets(f"{time.strftime('%H:%M:%S')} {self._name} {text}")
            print(line, file=sys.stderr, flush=True)
