"""A ring links the rows of many envs, so that stacks and n-step returns can be rebuilt."""

from typing import NamedTuple

import numpy as np

from playfield.replay.frames import BLOCK_FRAMES
from playfield.replay.segment import Segment

COLUMNS = {"action": np.int32, "reward": np.float32, "terminated": bool, "last": bool}


class Tail(NamedTuple):
    """A tail is a stream's newest row, with the (incarnation, start) of its next segment."""

    serial: int
    continued_by: tuple[int, int]


class Ring:
    """The ring holds the newest `capacity` rows. Row `serial` is in slot `serial % capacity`.

    `before` and `after` link the rows of one episode. An episode's first row precedes itself,
    which repeats its frame in a stack. A missing neighbour is `void`, an extra slot that links
    to itself, so a walk over many rows at once needs no branch.
    """

    def __init__(self, capacity: int, stack: int, extras: tuple[str, ...] = ()) -> None:
        self.capacity = capacity
        self.void = capacity
        self.written = 0
        self._stack = stack
        self._tails: dict[int, Tail] = {}
        self._sent = COLUMNS | dict.fromkeys(extras, np.float32)
        size = capacity + 1
        # Rows share their block, which is freed when the last of them is overwritten.
        self.blocks = np.empty(size, object)
        self.columns = {name: np.zeros(size, dtype) for name, dtype in self._sent.items()}
        self.offset = np.zeros(size, np.uint8)  # of the row's frame in its block
        self.before = np.full(size, self.void, np.int32)
        self.after = np.full(size, self.void, np.int32)
        self.columns.update(offset=self.offset, before=self.before, after=self.after)
        self.last = self.columns["last"]
        self.last[self.void] = True

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def holds(self, serials: np.ndarray) -> np.ndarray:
        """Return for each serial whether its row is in the ring."""
        return (serials >= self.written - len(self)) & (serials < self.written)

    def serials(self, slots: np.ndarray) -> np.ndarray:
        """Return the serial of the row that is now in each slot."""
        newest = self.written - 1
        return newest - (newest - slots.astype(np.int64)) % self.capacity

    def append(self, segment: Segment) -> tuple[np.ndarray, np.ndarray]:
        """Copy a segment in. Return its serials, and the slots that lost their row or stack."""
        length = segment.length
        envs = len(segment.streams)
        if length * envs > self.capacity:
            raise ValueError(f"{length * envs} rows do not fit a ring of {self.capacity}")
        serials = self.written + np.arange(envs * length).reshape(envs, length)
        slots = serials % self.capacity
        spoiled = self._evict(slots.ravel())
        self.written += slots.size

        for name in self._sent:
            self.columns[name][slots] = segment.columns[name].T
        block, offset = np.divmod(np.arange(length), BLOCK_FRAMES)
        self.offset[slots] = offset
        self.blocks[slots] = np.array(segment.blocks, object)[:, block]

        first = segment.columns["first"].T
        tails = self._advance_tails(segment, serials[:, -1])
        previous = np.column_stack([tails, slots[:, :-1]])
        self.before[slots] = np.where(first, slots, previous)
        self.after[slots] = self.void
        linked = ~first & (previous != self.void)
        self.after[previous[linked]] = slots[linked]
        return serials.ravel(), spoiled

    def _evict(self, slots: np.ndarray) -> np.ndarray:
        """Unlink these rows. Return their slots, and those whose stacks reach back to them."""
        spoiled = [slots]
        for _ in range(self._stack - 1):
            spoiled.append(self.after[spoiled[-1]])
        self.before[self.after[slots]] = self.void
        return np.setdiff1d(np.concatenate(spoiled), self.void)

    def _advance_tails(self, segment: Segment, newest: np.ndarray) -> np.ndarray:
        """Return the slot that each of the segment's streams continues from, or `void`."""
        previous = np.full(len(newest), self.void)
        following = (segment.incarnation, segment.start + segment.length)
        for env, stream in enumerate(segment.streams.tolist()):
            tail = self._tails.get(stream)
            if tail is not None and tail.serial >= self.written - self.capacity:
                if tail.continued_by == (segment.incarnation, segment.start):
                    previous[env] = tail.serial % self.capacity
                else:  # the actor restarted, which truncates its episode
                    self.last[tail.serial % self.capacity] = True
            self._tails[stream] = Tail(int(newest[env]), following)
        return previous

    def adopt(self, count: int) -> None:
        """Count as written the rows that were loaded after the newest, which must not wrap round.
        Their unfinished episodes end where they stand."""
        slots = np.arange(self.written, self.written + count)
        if self.written:
            # A block is known by the serial of its first row. For these rows that one is gone, and
            # its serial is another's.
            cut = slots[slots - self.offset[slots] < self.written]
            self.before[self.after[cut]] = self.void
            self.before[cut] = self.void
            self.after[cut] = self.void
            self.offset[cut] = 0
        self.last[slots] |= self.after[slots] == self.void
        self.written += count

    def stacks(self, slots: np.ndarray) -> np.ndarray:
        """Return the slots of each row's frame stack, oldest first: (*slots.shape, stack)."""
        history = [slots]
        for _ in range(self._stack - 1):
            history.append(self.before[history[-1]])
        return np.stack(history[::-1], axis=-1)

    def look_ahead(
        self, slots: np.ndarray, n_step: int, gamma: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Follow each row for `n_step` steps, or to the end of its episode.

        Return the discounted reward, the discount on the value where the walk stopped (zero
        after a termination), and the slot there, which is `void` if that row is yet to arrive.
        """
        reward = np.zeros(len(slots))
        discount = np.ones(len(slots))
        walking = np.ones(len(slots), bool)
        for _ in range(n_step):
            slots = np.where(walking, self.after[slots], slots)
            terminated = self.columns["terminated"][slots]
            reward += walking * discount * self.columns["reward"][slots]
            discount *= np.where(walking, gamma * ~terminated, 1)
            walking &= ~(terminated | self.last[slots])
        return reward.astype(np.float32), discount.astype(np.float32), slots

    def distinct_blocks(self, slots: np.ndarray) -> tuple[list[bytes], np.ndarray]:
        """Return the blocks of these rows' frames, each once, and each row's index into them."""
        return distinct_blocks(self.blocks, slots, self.serials(slots) - self.offset[slots])


def distinct_blocks(
    blocks: np.ndarray, rows: np.ndarray, starts: np.ndarray
) -> tuple[list[bytes], np.ndarray]:
    """Return each of `blocks[rows]` once, and each row's index into them. `starts` has the serial
    of the first row in each row's block."""
    _, example, index = np.unique(starts, return_index=True, return_inverse=True)
    return blocks[rows.ravel()[example]].tolist(), index.reshape(rows.shape).astype(np.int32)
