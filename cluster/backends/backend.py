"""The driver reaches its workers through a backend, wherever they run."""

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
    """These say what a machine has free, or what a worker claims and where it would rather run."""

    cpus: float = 0
    gpus: float = 0
    memory: float = 0
    node: str | None = None
    pinned: bool = False  # there or nowhere
    address: str = ""
    sees_all_gpus: bool = False  # of its node, though it uses only those that it claims


class Backend(Protocol):
    """A backend starts workers, waits for their calls, and ends them."""

    is_cluster: bool  # machines may come and go, and have disks of their own

    def nodes(self) -> list[Resources]:
        """Return what is free on each machine, the driver's first."""

    def spawn(
        self, name: str, build: Callable[[], AnyWorker], claim: Resources
    ) -> Handle[AnyWorker]:
        """Start the worker that `build` makes."""

    def workers_are_ready(self) -> None:
        """Start whatever was put off so that the workers could start sooner."""

    def address_of(self, handle: Handle[Any]) -> Future[str]:
        """Ask for the IP address of a worker's machine."""

    def wait(self, futures: Sequence[Future[Any]], timeout: float) -> list[Future[Any]]:
        """Return the calls that are done, in the given order, as soon as any is."""

    def put(self, value: Any) -> Any:
        """Return a stand-in for `value`, to be the argument of many calls."""

    def kill(self, handle: Handle[Any]) -> None:
        """End a worker at once."""

    def logger(self, run: str) -> Logger:
        """Return the logger that offers a run's figures to whatever monitors the machines."""

    def watching(self, patience: Callable[[], float]) -> AbstractContextManager[None]:
        """Return a context in which no env holds up the driver for over `patience()` seconds."""


def this_machine(gpus: int = 0) -> Resources:
    """Return the cores and memory that this process may use, in a container too."""
    cpus: float = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    memory = psutil.virtual_memory().available
    if quota := _cgroup_limit("cpu.max"):
        cpus = min(cpus, max(1, quota[0] // quota[1]))
    if limit := _cgroup_limit("memory.max"):
        memory = min(memory, limit[0])
    return Resources(cpus, gpus, memory)


def spin_briefly() -> None:
    """Shorten the wait of torch's threads, before it is imported. By default they spin for
    milliseconds while they wait for each other, which starves runs that share cores."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def _cgroup_limit(name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]
