"""A logger takes a run's metrics to a file, to TensorBoard, or to the user's own code."""

import json
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from typing_extensions import override

from playfield.cluster.metrics import events
from playfield.cluster.metrics.names import grouped


class Logger:
    """This is the base of all loggers. Each method does nothing by default."""

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        """Take one line of metrics. `step` counts env steps, or updates if the run has no actors.
        For an evaluation it is that of the weights, and so may be earlier than the last."""

    def video(self, path: Path) -> None:
        """Take the .mp4 file of an evaluation."""

    def close(self) -> None:
        """Finish writing."""


class FileLogger(Logger):
    """This logger appends to a file. What the disk refuses is kept and tried again, so that a disk
    that is full for a while costs nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending = bytearray()
        self._problem: str | None = None  # why the last attempt failed

    @override
    def close(self) -> None:
        self._append(b"")

    def _append(self, data: bytes) -> None:
        self._pending += data
        try:
            with self._path.open("ab", buffering=0) as file:
                while self._pending:
                    del self._pending[: file.write(self._pending)]
            self._problem = None
        except OSError as error:
            self._problem = f"cannot write {self._path}: {error.strerror}"


class JsonLinesLogger(FileLogger):
    """This logger writes a file of JSON lines, and tells the user when it starts to fall behind."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        super().__init__(path)
        self._say = say

    @override
    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        self.write_all([scalars])

    def write_all(self, rows: Iterable[Mapping[str, float]]) -> None:
        """Append a line for each row."""
        was_failing = self._problem
        self._append("".join(f"{json.dumps(row)}\n" for row in rows).encode())
        if self._problem and not was_failing:
            self._say(f"{self._problem}; the run goes on, and will write these lines later")


class TensorBoardLogger(FileLogger):
    """This logger writes TensorBoard's scalars in the caller's thread. The usual writer has a
    thread that dies at the first error, and whoever logs next then waits for ever."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Whatever an earlier file has from `first_step` on is hidden."""
        # The nanoseconds keep two stretches that begin within one second apart.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
        super().__init__(folder / name)
        self._append(events.opening(first_step))

    @override
    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        self._append(events.scalars(step, grouped(scalars)))
