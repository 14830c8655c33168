"""Stacking and compressing frames. A frame is one row of bytes, laid out by an ObsSpec."""

from collections.abc import Sequence

import lz4.block
import numpy as np

from playfield.replay.spec import ObsSpec

# Eight Atari frames just fit LZ4's 64 kB window, so each can refer to all before it.
BLOCK_FRAMES = 8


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


def compress(frames: np.ndarray) -> list[bytes]:
    """Compress one env's frames (T, bytes) in blocks of BLOCK_FRAMES; the last may be short."""
    return [
        lz4.block.compress(np.ascontiguousarray(frames[start : start + BLOCK_FRAMES]))
        for start in range(0, len(frames), BLOCK_FRAMES)
    ]


def decompress(
    spec: ObsSpec, blocks: Sequence[bytes], block: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """Return frame `offset[i]` of `blocks[block[i]]` for every index i: (*block.shape, bytes)."""
    size = spec.frame_bytes
    wanted = block.ravel().tolist()
    plain = {index: memoryview(lz4.block.decompress(blocks[index])) for index in set(wanted)}
    starts = (offset.ravel().astype(np.int64) * size).tolist()
    joined = bytearray().join(
        [plain[index][start : start + size] for index, start in zip(wanted, starts, strict=True)]
    )
    return np.frombuffer(joined, np.uint8).reshape(*block.shape, size)
