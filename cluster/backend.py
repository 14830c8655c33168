"""What the driver needs of the place where workers run, and that place without Ray."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil

from replay.errors import PlayfieldError
from replay.handle import Future, Handle


class WorkerLostError(PlayfieldError):
    """A worker's process is gone or silent, as opposed to its code raising."""


@dataclass(frozen=True)
class Resources:
    cpus: float = 0
    gpus: float = 0
    memory: float = 0


class Backend(Protocol):
    def nodes(self) -> list[Resources]:
        """What is free on each machine."""

    def spawn(self, name: str, build: Callable[[], object], claim: Resources) -> Handle:
        """Start the worker that `build` makes."""

    def wait(self, futures: Sequence[Future], timeout: float) -> list[Future]:
        """Those that are done, in the given order, as soon as any is."""

    def put(self, value: Any) -> Any:
        """A stand-in for `value` as an argument of many calls."""

    def kill(self, handle: Handle) -> None: ...


def this_machine(gpus: int = 0) -> Resources:
    """The cores and memory that this process may use, in a container too."""
    cpus: float = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    memory = psutil.virtual_memory().available
    if quota := _cgroup_limit("cpu.max"):
        cpus = min(cpus, max(1, quota[0] // quota[1]))
    if limit := _cgroup_limit("memory.max"):
        memory = min(memory, limit[0])
    return Resources(cpus, gpus, memory)


def _cgroup_limit(name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]


@dataclass(eq=False)
class Done:
    value: Any

    def result(self) -> Any:
        return self.value


@dataclass(eq=False)
class InlineHandle:
    worker: Any

    def call(self, method: str, *args: Any) -> Future:
        return Done(getattr(self.worker, method)(*args))


class InlineBackend:
    """Each call runs at once, in this thread. The order of events then depends on nothing but the
    driver's counters, which makes a run repeatable."""

    def nodes(self) -> list[Resources]:
        import torch

        return [this_machine(torch.cuda.device_count())]

    def spawn(self, name: str, build: Callable[[], object], claim: Resources) -> Handle:
        return InlineHandle(build())

    def wait(self, futures: Sequence[Future], timeout: float) -> list[Future]:
        return list(futures)

    def put(self, value: Any) -> Any:
        return value

    def kill(self, handle: Handle) -> None:
        """There is no process to end."""
