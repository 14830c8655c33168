"""A table holds what a learner trains on: a prioritized replay, a queue, or a dataset.

A table object is only settings. Each worker builds its own end from it: the shards that store
steps, an actor's writer, or a learner's reader.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeGuard

import numpy as np
from typing_extensions import override

from playfield.replay.common.errors import InputError
from playfield.replay.common.handle import Handle, Worker
from playfield.replay.frames import CompressedFrames
from playfield.replay.segment import Rollout
from playfield.replay.spec import ObsSpec

HELD_OUT_STEPS = 20_000  # at most about this many are scored
ACTORS_PER_SHARD = 8
MAX_SAMPLES_PER_CALL = 262_144

Shards = Sequence[Handle[Any]]
Piece = Callable[[], dict[str, np.ndarray]]


class Shard(Worker):
    """A shard is a worker that stores a table's steps. By default a checkpoint keeps none."""

    def seal(self) -> None:
        """Keep no new steps from now on, since a save has begun that actors may not know of."""

    def snapshot(self) -> list[Piece]:
        """Return a function for each file of a save, which gives that file as of this moment.

        The training waits for this, so it should share what never changes, such as frames. The
        functions must work whatever is added meanwhile, and in any thread.
        """
        return []

    def begin_save(self) -> int:
        """Take a snapshot, and return the number of its files."""
        self._unsaved = dict(enumerate(self.snapshot()))
        return len(self._unsaved)

    def save_piece(self, number: int) -> dict[str, np.ndarray]:
        """Return one of those files, and let go of the frames that only it still holds."""
        return self._unsaved.pop(number)()

    def end_save(self) -> None:
        """Let go of the files that were not asked for."""
        self._unsaved = {}

    def load_piece(self, piece: dict[str, np.ndarray], saved_capacity: int, sharing: int) -> None:
        """Load a piece of one of the `sharing` saved shards that this one takes over."""
        raise NotImplementedError

    def finish_loading(self) -> None:
        """Make a saved shard's steps usable, after its last piece."""


class Writer(Protocol):
    """A writer is an actor's end of a table."""

    shards: Shards  # set anew when one is replaced; what it is sent until then is lost

    def add(self, rollout: Rollout) -> None:
        """Return once the steps are stored, so that those an actor reports can be trained on.
        An env is known by its stream, since one actor may send rollouts of different envs."""


class Packed(Protocol):
    """A packed batch is one as it travels, before it is laid out for a network."""

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """Return the batch's arrays, by name."""


class CompressedBatch:
    """This is a packed batch whose frames are compressed. A GPU gets each of them only once, and
    stacks them itself, unless a subclass has a `decode` of its own."""

    def split(self) -> tuple[dict[str, np.ndarray], CompressedFrames]:
        """Return the batch's other arrays, and its frames."""
        raise NotImplementedError

    def decode(self, spec: ObsSpec) -> dict[str, np.ndarray]:
        """Return the batch's arrays, by name."""
        columns, frames = self.split()
        return columns | frames.stacked(spec)


def decodes_as_usual(packed: Packed) -> TypeGuard[CompressedBatch]:
    """Return whether this is a compressed batch whose class has no `decode` of its own."""
    return isinstance(packed, CompressedBatch) and type(packed).decode is CompressedBatch.decode


class Reader:
    """A reader is a learner's end of a table. It gives batches while a shard is lost too, since
    other learners wait for this one."""

    shards: Shards = ()

    def take(self, count: int) -> Iterable[Packed]:
        """Return the next `count` batches."""
        raise NotImplementedError

    def update(self, batches: Any, priorities: np.ndarray) -> None:
        """Hand back the learner's priorities for what `take` returned, without waiting."""

    def flush(self) -> None:
        """Wait until the shards have all that was sent."""

    def metrics(self) -> dict[str, float]:
        """Return figures about the table, for the run's metrics."""
        return {}

    def held_out(self) -> Iterable[Packed]:
        """Return the batches that are never trained on, each with a `mask` of its steps."""
        return ()

    def each_episode(self) -> Iterable[tuple[dict[str, Any], Packed]]:
        """Return what is known of each episode of a dataset, with a batch of its steps."""
        return ()

    def begin_phase(self, is_read: bool, recorded: Path | None) -> None:
        """Prepare for a phase, which may read another table. `recorded` is the dataset of the
        episodes that the run has recorded so far."""


@dataclass(frozen=True)
class ReaderContext:
    """The context is what the runtime tells a reader. All learners have the same seed."""

    obs: ObsSpec
    seed: int
    shards: Shards = ()
    rows_per_shard: int = 0
    rank: int = 0
    learners: int = 1  # each of which takes an equal share of every batch
    batches_per_call: int = 1
    dataset: Path | None = None  # the run's, on this machine


@dataclass(frozen=True)
class Demand:
    """A demand describes the workers that a table is to serve."""

    actors: int  # that start now
    expected_actors: int  # that the learners will probably keep busy
    max_actors: int  # with all that may start later
    envs_per_actor: int
    segment_steps: int
    learners: int
    batches_per_call: int
    cpus: float
    shards: int | None = None  # if the user chose


class Sharding(NamedTuple):
    """A sharding is a table's answer to a `Demand`."""

    shards: int
    rows_per_shard: int
    cause: str  # the setting that decides the size, for an error about memory


class Table:
    """This is the base of all tables. One that only reads a dataset needs nothing but `reader`."""

    takes_steps: ClassVar[bool] = False  # whether actors write to it

    def saved_rows(self) -> int:
        """Return the most rows that a checkpoint holds, over all shards. At 0 it holds none."""
        return 0

    def reader(self, context: ReaderContext) -> Reader:
        """Build a learner's end."""
        raise NotImplementedError

    def writer(self, shards: Shards, num_streams: int) -> Writer:
        """Build an actor's end. `num_streams` is the number of envs in the whole run."""
        raise NotImplementedError

    def shard(self, rows: int, seed: int, incarnation: int) -> Shard:
        """Build one shard. A shard that replaces a lost one has a new `incarnation`."""
        raise NotImplementedError

    def max_actors(self, envs_per_actor: int, segment_steps: int) -> int:
        """Return the most actors that the table has room for."""
        raise NotImplementedError

    def sharding(self, demand: Demand) -> Sharding:
        """Choose the number and size of the shards, or refuse settings that cannot work."""
        raise NotImplementedError

    def rows_for_one_batch(self) -> int:
        """Return how many steps each env of one actor must add before a batch can be read."""
        raise NotImplementedError


@dataclass(frozen=True)
class ReplayTable(Table):
    """A replay keeps the newest `capacity` rows, and gives random draws from them."""

    takes_steps: ClassVar[bool] = True

    capacity: int  # over all shards

    @property
    def batch_steps(self) -> int:
        """Return the steps in one update, over all learners."""
        raise NotImplementedError

    @property
    def reach(self) -> int:
        """Return the rows that one item spans."""
        raise NotImplementedError

    @override
    def saved_rows(self) -> int:
        return self.capacity

    @override
    def max_actors(self, envs_per_actor: int, segment_steps: int) -> int:
        return self.capacity // (2 * envs_per_actor * (segment_steps + self.reach))

    @override
    def rows_for_one_batch(self) -> int:
        return 2 * self.reach

    @override
    def sharding(self, demand: Demand) -> Sharding:
        automatic = min(math.ceil(demand.expected_actors / ACTORS_PER_SHARD), demand.actors)
        shards = demand.shards or automatic
        streams = demand.max_actors * demand.envs_per_actor
        if shards > (envs := demand.actors * demand.envs_per_actor):
            raise InputError(f"shards = {shards} is more than the {envs} envs that feed them")
        if shards > 4 * demand.cpus:
            raise InputError(
                f"shards = {shards} is more than the {demand.cpus:g} free CPUs can serve"
            )
        if self.batch_steps * demand.batches_per_call > MAX_SAMPLES_PER_CALL:
            raise InputError(
                f"batch_size x publish_every_updates is above {MAX_SAMPLES_PER_CALL:,}"
            )
        # Each env's newest segment must fit, with the rows that its oldest item reaches back to.
        least = shards * math.ceil(streams / shards) * (demand.segment_steps + self.reach)
        cause = f"capacity = {self.capacity:,}"
        if self.capacity < least:
            raise InputError(f"{cause} is too small for {streams} envs; use {least:,} or more")
        return Sharding(shards, self.capacity // shards, cause)


def make_shard(snapshot: object, table: Table, rows: int, seed: int, incarnation: int) -> Shard:
    """Build a shard in its own process, which then needs to import little else. The snapshot of
    the plug-ins is unpickled first, since the table may be a plug-in's own."""
    return table.shard(rows, seed, incarnation)


def share_of_batch(name: str, size: int, learners: int) -> int:
    """Return one learner's share of a size, which the learners must divide evenly."""
    if size % learners:
        raise InputError(f"{name} = {size} cannot be shared by {learners} learners")
    return size // learners
