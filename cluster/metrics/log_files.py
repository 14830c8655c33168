"""The files that grow during a run. A disk that is full for a while costs them nothing."""

import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class LogFile:
    """Appends in the caller's thread. What the disk refuses is kept, and tried again later."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending = bytearray()
        self.problem: str | None = None  # why the last attempt failed

    def append(self, data: bytes = b"") -> None:
        self._pending += data
        try:
            with self._path.open("ab", buffering=0) as file:
                while self._pending:
                    del self._pending[: file.write(self._pending)]
            self.problem = None
        except OSError as error:
            self.problem = f"cannot write {self._path}: {error.strerror}"


class EventFile(LogFile):
    """TensorBoard's scalars. Its usual writer has a thread that dies at the first error, and
    whoever logs next then waits for ever."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Whatever an earlier file has from `first_step` on is hidden."""
        # The nanoseconds keep two stretches that begin within one second apart.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
        super().__init__(folder / name)
        self._add(file_version="brain.Event:2")
        self._add(step=first_step, session_log={"status": "START"})

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._add(step=step, summary={"value": values})

    def _add(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        pieces = len(event).to_bytes(8, "little"), event
        self.append(b"".join(each + masked_crc32c(each).to_bytes(4, "little") for each in pieces))
