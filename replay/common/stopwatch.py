"""Where a worker's time goes."""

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
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by part
    essential_cpu_seconds: float = 0.0  # of all this process's threads


class Stopwatch:
    """`with watch(part)` may nest, and each moment then counts for the innermost part."""

    def __init__(self) -> None:
        self._spent = Spent()
        self._part: Part | None = None
        self._wall = self._cpu = 0.0

    @contextmanager
    def __call__(self, part: Part) -> Iterator[None]:
        outer = self._switch(part)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, part: Part | None) -> Part | None:
        before, wall, cpu = self._part, clock.now(), time.process_time()
        if before:
            self._spent.seconds[before] += wall - self._wall
        if before in ESSENTIAL:
            self._spent.essential_cpu_seconds += cpu - self._cpu
        self._part, self._wall, self._cpu = part, wall, cpu
        return before

    def take(self) -> Spent:
        """What was spent since the last call."""
        spent, self._spent = self._spent, Spent()
        return spent

    def timing(self, shards: Sequence[Handle[Any]]) -> list[Handle[Any]]:
        """The same shards, whose calls count as transfer until they are answered."""
        return [_Timed(shard, self) for shard in shards]


@dataclass(frozen=True)
class _Timed:
    inner: Any  # a handle, or a future of its
    watch: Stopwatch

    def call(self, method: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        with self.watch("transfer"):
            return _Timed(self.inner.call(method, *args, **kwargs), self.watch)

    def result(self) -> Any:
        with self.watch("transfer"):
            return self.inner.result()
