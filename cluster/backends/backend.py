"""What the driver needs of the place where workers run."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import psutil

from playfield.cluster.metrics.loggers import Logger
from playfield.replay.common.handle import Future, Handle, Worker

AnyWorker = TypeVar("AnyWorker", bound=Worker)


@dataclass(frozen=True)
class Resources:
    """What a machine has free, or what a worker claims and where it would rather run."""

    cpus: float = 0
    gpus: float = 0
    memory: float = 0
    node: str | None = None
    pinned: bool = False  # there or nowhere
    address: str = ""


class Backend(Protocol):
    is_cluster: bool  # machines may come and go, and have disks of their own

    def nodes(self) -> list[Resources]:
        """What is free on each machine, the driver's first."""

    def spawn(
        self, name: str, build: Callable[[], AnyWorker], claim: Resources
    ) -> Handle[AnyWorker]:
        """Start the worker that `build` makes."""

    def address_of(self, handle: Handle[Any]) -> Future[str]:
        """Ask for the IP address of a worker's machine."""

    def wait(self, futures: Sequence[Future[Any]], timeout: float) -> list[Future[Any]]:
        """Those that are done, in the given order, as soon as any is."""

    def put(self, value: Any) -> Any:
        """A stand-in for `value` as an argument of many calls."""

    def kill(self, handle: Handle[Any]) -> None: ...

    def logger(self, run: str) -> Logger:
        """Return the logger that offers a run's figures to whatever monitors the machines."""

    def watching(self, patience: Callable[[], float]) -> AbstractContextManager[None]:
        """Inside, no env holds up the driver for more than `patience()` seconds at a call."""


def this_machine(gpus: int = 0) -> Resources:
    """The cores and memory that this process may use, in a container too."""
    cpus: float = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    memory = psutil.virtual_memory().available
    if quota := _cgroup_limit("cpu.max"):
        cpus = min(cpus, max(1, quota[0] // quota[1]))
    if limit := _cgroup_limit("memory.max"):
        memory = min(memory, limit[0])
    return Resources(cpus, gpus, memory)


def spin_briefly() -> None:
    """Call before torch is imported. By default its threads spin for milliseconds while they wait
    for each other, so runs that share cores lose most of their time."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def _cgroup_limit(name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]
