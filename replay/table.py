"""What the runtime needs of a table, be it a prioritized replay, a queue or windows."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from playfield.replay.common.handle import Handle
from playfield.replay.segment import Rollout
from playfield.replay.spec import ObsSpec

HELD_OUT_STEPS = 20_000  # at most about this many are scored


class Writer(Protocol):
    shards: Sequence[Handle]  # set anew when one is replaced; what it is sent until then is lost

    def add(self, rollout: Rollout) -> None:
        """Returns once stored, so the steps that an actor reports can be trained on."""


class Packed(Protocol):
    """A batch as it travels, before it is laid out for a network."""

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]: ...


class Reader(Protocol):
    """It gives batches while a shard is lost too, since other learners wait for this one."""

    shards: Sequence[Handle]

    def take(self, count: int) -> Iterable[Packed]:
        """The next `count` batches."""

    def update(self, batches: Any, priorities: np.ndarray) -> None:
        """Hand back the learner's priorities for what `take` returned, without waiting."""

    def flush(self) -> None:
        """Wait until the shards have all that was sent."""

    def metrics(self) -> dict[str, float]: ...


@runtime_checkable
class HoldsOut(Protocol):
    def held_out(self) -> Iterable[Packed]:
        """Batches that are never trained on, each with a `mask` that marks its steps."""


@runtime_checkable
class ListsEpisodes(Protocol):
    def each_episode(self) -> Iterable[tuple[dict[str, Any], Packed]]:
        """What is known of each episode, and a batch of its steps."""


@runtime_checkable
class Switches(Protocol):
    def begin(self, reads: bool, given: Path | None, own: Path) -> None:
        """Start a phase that `reads` the user's dataset and the run's own, or one that does not."""


class PlainReader:
    """What a Reader with no priorities has no use for."""

    shards: Sequence[Handle] = ()

    def update(self, batches: Any, priorities: np.ndarray) -> None:
        """There are none."""

    def flush(self) -> None:
        """Nothing is sent to a shard."""

    def metrics(self) -> dict[str, float]:
        return {}


class Source(Protocol):
    """Settings, from which each learner builds its reader."""

    def reader(self, shards: Sequence[Handle], seed: int, rank: int = 0) -> Reader:
        """For one learner's share of each batch. All learners have the same seed."""


class Table(Source, Protocol):
    """A source that actors add to. Each worker builds its own end of it."""

    def shard(self, seed: int, incarnation: int) -> object:
        """For checkpoints, a shard has `seal`, after which it keeps no new steps, and `num_pieces`.
        One that has any pieces also has `save_piece`, `load_piece` and `finish_loading`."""

    def writer(self, shards: Sequence[Handle], num_streams: int) -> Writer: ...
