"""A stopwatch measures where a worker's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from playfield.replay.common import clock
from playfield.replay.common.handle import Future, Handle

Part = Literal["emulator", "inference", "learning", "replay", "transfer"]
PARTS: tuple[Part, ...] = get_args(Part)
ESSENTIAL = PARTS[:3]  # what no arrangement of workers could do without


@dataclass
class Spent:
    """This is the time that a worker has spent on each part of its work."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by part
    essential_cpu_seconds: float = 0.0  # of all this process's threads


class Stopwatch:
    """`with watch(part)` times a part. These may nest, and each moment counts for the innermost."""

    def __init__(self) -> None:
        self._spent = Spent()
        self._part: Part | None = None
        self._wall = 0.0
        self._cpu = 0.0

    @contextmanager
    def __call__(self, part: Part) -> Iterator[None]:
        """Count the time inside this context for `part`."""
        outer = self._switch(part)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, part: Part | None) -> Part | None:
        before = self._part
        wall = clock.now()
        cpu = time.process_time()
        if before:
            self._spent.seconds[before] += wall - self._wall
        if before in ESSENTIAL:
            self._spent.essential_cpu_seconds += cpu - self._cpu
        self._part = part
        self._wall = wall
        self._cpu = cpu
        return before

    def take(self) -> Spent:
        """Return what was spent since the last call."""
        spent = self._spent
        self._spent = Spent()
        return spent

    def timing(self, shards: Sequence[Handle[Any]]) -> list[Handle[Any]]:
        """Return the same shards, whose calls now count as transfer until they are answered."""
        return [_Timed(shard, self) for shard in shards]


@dataclass(frozen=True)
class _Timed:
    """This wraps a handle or a future, and counts its time as transfer."""

    inner: Any  # a handle, or a future of its
    watch: Stopwatch

    def call(self, method: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        with self.watch("transfer"):
            return _Timed(self.inner.call(method, *args, **kwargs), self.watch)

    def result(self) -> Any:
        with self.watch("transfer"):
            return self.inner.result()
