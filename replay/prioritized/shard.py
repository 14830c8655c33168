"""This is one shard of prioritized replay (Schaul et al. 2016), as in Horgan et al. 2018."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from typing_extensions import override

from playfield.replay.common.errors import MisfitError
from playfield.replay.prioritized.ring import Ring, distinct_blocks
from playfield.replay.prioritized.sum_tree import SumTree
from playfield.replay.segment import Segment
from playfield.replay.table import Piece, Shard

MIN_PRIORITY = 1e-3
ROW_BYTES = 48  # columns, links and tree; frames come on top
PIECE_ROWS = 16_384  # bounds the messages and files of a save
_SERIAL_BITS = 44  # a key is the shard's incarnation above the row's serial


@dataclass(frozen=True)
class ReplaySettings:
    """These settings say what a shard holds, and how it makes transitions."""

    capacity: int  # rows in this shard
    stack: int
    n_step: int
    gamma: float
    alpha: float  # 0 samples uniformly
    actor_priorities: bool = False  # first priorities from the extras `q_taken` and `q_best`


@dataclass(frozen=True)
class Status:
    """A status is what a reader must know of a shard to split its draws."""

    mass: float  # sum of priorities, after alpha
    items: int
    dropped_priorities: int


@dataclass(frozen=True)
class Sample:
    """A sample is M transitions, with their frames still compressed.

    `block` and `offset` are (M, 2, stack) and locate the frames of `obs` and `next_obs`. The other
    columns are (M,): `key`, `action`, `reward`, `discount` and `probability`.
    """

    columns: dict[str, np.ndarray]
    blocks: list[bytes]


class PrioritizedShard(Shard):
    """This shard stores steps in a ring, and draws them by priority.

    A step becomes an item once its n-step future is here, and stays one while its stack is.

    No method blocks, and none keeps a reference to an array it is given: such arrays are views
    that would pin Ray's object store.
    """

    def __init__(self, settings: ReplaySettings, seed: int, incarnation: int = 0) -> None:
        self._settings = settings
        self._key_base = incarnation << _SERIAL_BITS
        self._rng = np.random.default_rng(seed)
        extras = ("q_taken", "q_best") if settings.actor_priorities else ()
        self._ring = Ring(settings.capacity, settings.stack, extras)
        self._tree = SumTree(settings.capacity)  # zero wherever there is no item
        self._waiting = np.empty(0, np.int64)  # serials whose future is yet to arrive
        self._items = 0
        self._dropped = 0
        self._max_priority = 1.0
        self._is_sealed = False
        self._loading = 0  # rows of the saved shard whose pieces are arriving

    def status(self) -> Status:
        """Return the shard's mass and counts."""
        return Status(self._tree.total, self._items, self._dropped)

    @override
    def status_line(self) -> str:
        return f"{self._items:,} items, mass {self._tree.total:.4g}"

    @override
    def seal(self) -> None:
        self._is_sealed = True

    def add(self, segment: Segment) -> None:
        """Store a segment over the oldest rows, and make items of the steps now complete."""
        if self._is_sealed:
            return
        serials, spoiled = self._ring.append(segment)
        self._items -= int(np.count_nonzero(self._tree.get(spoiled)))
        self._tree.set(spoiled, 0.0)
        self._admit(np.concatenate([self._waiting, serials]))

    def _admit(self, serials: np.ndarray) -> None:
        ring = self._ring
        settings = self._settings
        serials = serials[ring.holds(serials)]
        slots = serials % ring.capacity
        usable = ~ring.last[slots] & (ring.stacks(slots)[:, 0] != ring.void)
        reward, discount, ends = ring.look_ahead(slots, settings.n_step, settings.gamma)
        self._waiting = serials[usable & (ends == ring.void)]
        ready = usable & (ends != ring.void)
        priorities = np.full(len(slots), self._max_priority)
        if settings.actor_priorities:
            target = reward + discount * ring.columns["q_best"][ends]
            priorities = np.abs(target - ring.columns["q_taken"][slots])
        self._set(slots[ready], priorities[ready])
        self._items += int(ready.sum())

    def _set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        floored = np.maximum(priorities, MIN_PRIORITY, dtype=np.float64)
        self._tree.set(slots, floored**self._settings.alpha)

    def sample(self, count: int) -> tuple[Sample | None, Status]:
        """Return stratified draws in storage order, or None if there are none, and the status. Each
        `probability` is within this shard."""
        if count == 0 or self._items == 0:
            return None, self.status()
        ring = self._ring
        settings = self._settings
        slots = self._tree.find((np.arange(count) + self._rng.random(count)) / count)
        reward, discount, ends = ring.look_ahead(slots, settings.n_step, settings.gamma)
        frames = ring.stacks(np.column_stack([slots, ends]))
        blocks, block = ring.distinct_blocks(frames)
        columns = {
            "key": self._key_base + ring.serials(slots),
            "action": ring.columns["action"][slots].astype(np.int64),
            "reward": reward,
            "discount": discount,
            "probability": self._tree.get(slots) / self._tree.total,
            "block": block,
            "offset": ring.offset[frames],
        }
        return Sample(columns, blocks), self.status()

    def update(self, keys: np.ndarray, priorities: np.ndarray, highest: float = 0.0) -> None:
        """Set priorities (before alpha). `highest` is the largest that any shard has been given.

        Keys of items that are gone, or that an earlier incarnation issued, are dropped.
        """
        if not np.isfinite(priorities).all():
            raise ValueError("priorities must be finite")
        serials = keys - self._key_base
        slots = serials % self._ring.capacity
        live = self._ring.holds(serials) & (self._tree.get(slots) > 0)
        self._set(slots[live], priorities[live])
        self._dropped += int((~live).sum())
        self._max_priority = max(self._max_priority, float(priorities.max(initial=highest)))

    @override
    def snapshot(self) -> list[Piece]:
        ring = self._ring
        firsts = range(0, len(ring), PIECE_ROWS)
        # The oldest rows are saved first, so that few are overwritten while a piece holds them.
        oldest = ring.written % ring.capacity // PIECE_ROWS if ring.written > ring.capacity else 0
        return [self._piece_from(first) for first in (*firsts[oldest:], *firsts[:oldest])]

    def _piece_from(self, first: int) -> Piece:
        ring = self._ring
        span = slice(first, min(first + PIECE_ROWS, len(ring)))
        slots = np.arange(span.start, span.stop)
        arrays = {name: column[span].copy() for name, column in ring.columns.items()} | {
            "slot": slots,
            "weight": self._tree.get(slots),
            "written": np.array(ring.written),
            "max_priority": np.array(self._max_priority),
        }
        starts = ring.serials(slots) - ring.offset[span]
        return partial(_with_frames, arrays, ring.blocks[span].copy(), starts)

    @override
    def load_piece(self, piece: dict[str, np.ndarray], saved_capacity: int, sharing: int) -> None:
        """Load a piece of a saved shard. Call `finish_loading` after that shard's last.

        This shard takes over `sharing` saved ones. Each gets an equal part of it, after those
        before, and fills it with its newest rows.
        """
        ring = self._ring
        written = int(piece["written"])
        if piece["slot"].max() >= min(written, saved_capacity):
            raise MisfitError("its replay is larger than its capacity")
        count = min(written, saved_capacity, ring.capacity // sharing)
        self._loading = count

        def new_slots(old: np.ndarray) -> np.ndarray:
            age = (written - 1 - old.astype(np.int64)) % saved_capacity
            is_kept = (old < saved_capacity) & (age < count)
            return np.where(is_kept, ring.written + count - 1 - age, ring.void)

        slots = new_slots(piece["slot"])
        kept = slots != ring.void
        slots = slots[kept]
        for name, column in ring.columns.items():
            values = piece[name][kept]
            column[slots] = new_slots(values) if name in ("before", "after") else values
        bounds = pairwise([0, *piece["block_ends"].tolist()])
        blocks = [piece["block_bytes"][start:end].tobytes() for start, end in bounds]
        ring.blocks[slots] = np.array(blocks, object)[piece["block"][kept]]
        self._tree.set(slots, piece["weight"][kept])
        self._max_priority = max(self._max_priority, float(piece["max_priority"]))

    @override
    def finish_loading(self) -> None:
        """Make items of the saved episodes' newest steps too, since none will be continued."""
        ring = self._ring
        count = self._loading
        self._loading = 0
        slots = np.arange(ring.written, ring.written + count)
        if np.equal(ring.blocks[slots], np.array(None)).any():
            raise MisfitError("a part of its replay is missing")
        ring.adopt(count)
        self._tree.set(slots[ring.stacks(slots)[:, 0] == ring.void], 0.0)
        self._items += int(np.count_nonzero(self._tree.get(slots)))
        self._admit(slots[self._tree.get(slots) == 0])


def _with_frames(
    arrays: dict[str, np.ndarray], row_blocks: np.ndarray, starts: np.ndarray
) -> dict[str, np.ndarray]:
    """Finish a piece of a snapshot, which until now has shared its blocks with the ring."""
    blocks, block = distinct_blocks(row_blocks, np.arange(len(starts)), starts)
    return arrays | {
        "block": block,
        "block_bytes": np.frombuffer(b"".join(blocks), np.uint8),
        "block_ends": np.cumsum([len(each) for each in blocks]),
    }
