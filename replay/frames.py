"""Stacking and compressing frames. A frame is one row of bytes, laid out by an ObsSpec."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache, partial

import lz4.block
import lz4.frame
import numpy as np

from playfield.replay.spec import ObsSpec

# Eight Atari frames just fit LZ4's 64 kB window, so each can refer to all before it.
BLOCK_FRAMES = 8
_PIECE_BYTES = 2 << 20  # of frames that are decoded together
_STREAM_END = bytes(4)
_BLOCK_LIMITS = {
    64 << 10: lz4.frame.BLOCKSIZE_MAX64KB,
    256 << 10: lz4.frame.BLOCKSIZE_MAX256KB,
    1 << 20: lz4.frame.BLOCKSIZE_MAX1MB,
    4 << 20: lz4.frame.BLOCKSIZE_MAX4MB,
}


class FrameStack:
    """The stack holds each env's latest frames, oldest first.

    At the start of an episode it is filled with the first frame.
    """

    def __init__(self, spec: ObsSpec, num_envs: int) -> None:
        self._obs = np.zeros((num_envs, spec.stack, spec.frame_bytes), np.uint8)

    def push(self, frame: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Add `frame` (N, bytes) and return a new array (N, stack, bytes)."""
        self._obs = np.concatenate([self._obs[:, 1:], frame[:, None]], axis=1)
        self._obs[first] = frame[first, None]
        return self._obs


def frame_numbers(block: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return the numbers by which `CompressedFrames` knows the frames at these places."""
    numbers: np.ndarray = block * BLOCK_FRAMES + offset
    return numbers


def compress(frames: np.ndarray) -> list[bytes]:
    """Compress one env's frames (T, bytes) in blocks of BLOCK_FRAMES; the last may be short."""
    return [
        lz4.block.compress(np.ascontiguousarray(frames[start : start + BLOCK_FRAMES]))
        for start in range(0, len(frames), BLOCK_FRAMES)
    ]


@dataclass(frozen=True)
class CompressedFrames:
    """These are the frames of some named arrays, such as a batch's `obs` and `next_obs`.

    Frame number n is frame `n % BLOCK_FRAMES` of `blocks[n // BLOCK_FRAMES]`.
    """

    blocks: Sequence[bytes]
    numbers: Mapping[str, np.ndarray]  # all of one shape
    rows_share_blocks: bool = False  # as they do when the first axis is time

    def stacked(self, spec: ObsSpec, pool: Executor | None = None) -> dict[str, np.ndarray]:
        """Return new arrays (*numbers.shape, bytes), with a frame in the place of each number.
        Large ones are divided among the threads of `pool`."""
        numbers = np.array(list(self.numbers.values()))
        arrays = [np.empty((*each.shape, spec.frame_bytes), np.uint8) for each in numbers]
        pieces = [slice(None)] if self.rows_share_blocks else _pieces(numbers, spec)
        each_piece = pool.map if pool and len(pieces) > 1 else map
        list(each_piece(partial(self._fill, arrays, numbers), pieces))
        return dict(zip(self.numbers, arrays, strict=True))

    def distinct(
        self, spec: ObsSpec, empty: Callable[[tuple[int, int]], np.ndarray]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return each frame once, in an array (F, bytes) from `empty`, and for each name the
        indices into it that give what `stacked` does."""
        wanted, indices = _distinct(np.array(list(self.numbers.values())))
        frames = empty((len(wanted), spec.frame_bytes))
        for rows in _pieces(wanted[None], spec):
            self._fill([frames], wanted[None], rows)
        return frames, dict(zip(self.numbers, indices, strict=True))

    def _fill(self, arrays: Sequence[np.ndarray], numbers: np.ndarray, rows: slice) -> None:
        """Copy the frames `numbers[i][rows]` into `arrays[i][rows]`."""
        block, offset = np.divmod(numbers[:, rows], BLOCK_FRAMES)
        needed, index = _distinct(block)
        blocks = [self.blocks[each] for each in needed.tolist()]
        plain, firsts = _decompress(blocks, arrays[0].shape[-1])
        for array, places in zip(arrays, firsts[index] + offset, strict=True):
            # With the default mode, NumPy would write to a temporary array first.
            plain.take(places, 0, array[rows], mode="clip")


def _pieces(numbers: np.ndarray, spec: ObsSpec) -> list[slice]:
    """Divide the rows of `numbers` (arrays, rows, ...) into equal pieces that fit the cache."""
    rows = numbers.shape[1]
    step = math.ceil(rows / math.ceil(numbers.size * spec.frame_bytes / _PIECE_BYTES))
    return [slice(start, start + step) for start in range(0, rows, step)]


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what `np.unique` does with `return_inverse`, but sooner for a few hundred values."""
    ordered = np.sort(values, axis=None)
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    distinct = ordered[is_new]
    return distinct, distinct.searchsorted(values)


def _decompress(blocks: list[bytes], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return all the frames (F, size) of these blocks, and the index of each block's first.

    The blocks are joined into one stream of LZ4's frame format, which Arrow decodes in one call
    and without the GIL. A stored block opens with its plain length, and there its compressed
    length takes that place.
    """
    import pyarrow

    header = _stream_header(BLOCK_FRAMES * size)
    stream = bytearray().join([header, *blocks, _STREAM_END])
    lengths = np.fromiter(map(len, blocks), np.int64, len(blocks))
    starts = len(header) + lengths.cumsum() - lengths
    words = np.ndarray(len(stream) - 3, "<u4", stream, strides=1)  # one at every byte
    counts = words[starts].astype(np.int64) // size
    ends = counts.cumsum()
    if header:
        words[starts] = lengths - 4
        pool = pyarrow.system_memory_pool()  # Arrow's own hands memory back between two updates
        plain = pyarrow.Codec("lz4").decompress(stream, int(ends[-1]) * size, memory_pool=pool)
    else:
        plain = b"".join(map(lz4.block.decompress, blocks))
    return np.frombuffer(plain, np.uint8).reshape(-1, size), ends - counts


@cache
def _stream_header(block_bytes: int) -> bytes:
    """Return the header of a stream of such blocks, or nothing if they are too large for one."""
    worst = block_bytes + block_bytes // 255 + 16  # noise grows when it is compressed
    for limit, code in _BLOCK_LIMITS.items():
        if worst <= limit:
            return bytes(lz4.frame.LZ4FrameCompressor(code, block_linked=False).begin())
    return b""
