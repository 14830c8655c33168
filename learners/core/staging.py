"""Batches reach a GPU through a ring of pinned buffers, on a stream of their own."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from playfield.learners.core.learner import Batch
from playfield.replay.common.prefetch import prefetch
from playfield.replay.spec import ObsSpec
from playfield.replay.table import Packed, decodes_as_usual

THREADS = 3
AHEAD = 4
_FRAMES = " frames"  # the name of a batch's distinct frames, which none of its own arrays has


@dataclass
class Slot:
    """A slot holds one batch at a time in pinned memory, with a lasting buffer for each array."""

    copied: torch.cuda.Event  # when the GPU had read its last batch
    buffers: dict[str, Tensor] = field(default_factory=dict)  # of bytes
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    stacks: tuple[str, ...] = ()  # the arrays that hold indices into the frames

    def decode(self, packed: Packed, spec: ObsSpec) -> "Slot":
        """Decode a batch into the buffers. This makes no call to CUDA, which another thread may
        be capturing a graph with, so an array that outgrows its buffer stays unpinned for now."""
        if decodes_as_usual(packed):
            columns, compressed = packed.split()
            frames, indices = compressed.distinct(spec, lambda shape: self._empty(_FRAMES, shape))
            self.arrays = {_FRAMES: frames}
        else:
            columns, indices = packed.decode(spec), {}
            self.arrays = {}
        self.stacks = tuple(indices)
        for name, array in (columns | indices).items():
            self._put(name, array)
        return self

    def pinned(self) -> dict[str, Tensor]:
        """Return the batch's arrays as pinned tensors, after growing any buffer that is small."""
        for name, array in self.arrays.items():
            if not self._fits(name, array.nbytes):
                size = 1 << array.nbytes.bit_length()  # torch's allocator rounds up like this too
                self.buffers[name] = torch.empty(size, dtype=torch.uint8, pin_memory=True)
                self._put(name, array)
        return {name: torch.from_numpy(array) for name, array in self.arrays.items()}

    def _put(self, name: str, array: np.ndarray) -> None:
        self.arrays[name] = self._empty(name, array.shape, array.dtype)
        self.arrays[name][...] = array

    def _empty(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
        if self._fits(name, math.prod(shape) * np.dtype(dtype).itemsize):
            return np.ndarray(shape, dtype, self.buffers[name].numpy())
        return np.empty(shape, dtype)

    def _fits(self, name: str, size: int) -> bool:
        return name in self.buffers and size <= len(self.buffers[name])


class Staging:
    """This decodes batches ahead in threads, and copies them while the GPU runs earlier updates.

    Only the host's buffers are used again. Each batch has new tensors on the GPU.
    """

    def __init__(self, spec: ObsSpec, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._free: deque[Slot] = deque()

    def batches(self, packed: Iterable[Packed]) -> Iterator[Batch]:
        """Yield each batch on the GPU, ready for any work on the current stream."""
        jobs = ((self._free_slot(), each) for each in packed)
        for slot in prefetch(jobs, lambda job: job[0].decode(job[1], self._spec), AHEAD, THREADS):
            batch = self._send(slot)
            self._free.append(slot)
            yield batch

    def _free_slot(self) -> Slot:
        if len(self._free) < 2:  # the newest is probably still being copied
            return Slot(torch.cuda.Event())
        slot = self._free.popleft()
        slot.copied.synchronize()
        return slot

    def _send(self, slot: Slot) -> Batch:
        pinned = slot.pinned()
        with torch.cuda.stream(self._stream):
            batch = {
                name: each.to(self._device, non_blocking=True, copy=True)
                for name, each in pinned.items()
            }
        slot.copied.record(self._stream)
        updates = torch.cuda.current_stream(self._device)
        updates.wait_event(slot.copied)
        for tensor in batch.values():
            tensor.record_stream(updates)  # or the next copy could get its memory too soon
        if slot.stacks:
            words = batch.pop(_FRAMES).view(torch.int32)  # which move faster than bytes
            for name in slot.stacks:
                frames = words.index_select(0, batch[name].flatten()).view(torch.uint8)
                batch[name] = frames.unflatten(0, batch[name].shape)
        return batch
