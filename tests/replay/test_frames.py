from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from playfield.replay.frames import BLOCK_FRAMES, CompressedFrames, compress
from playfield.replay.spec import ObsSpec, View


def stored(size, kind):
    """Return blocks of two streams, which both end in a short one, and each frame by its number."""
    rng = np.random.default_rng(0)
    blocks, frames = [], {}
    for length in (19, 9):
        stream = rng.integers(256 if kind == "noise" else 2, size=(length, size), dtype=np.uint8)
        frames |= dict(enumerate(stream, len(blocks) * BLOCK_FRAMES))
        blocks += compress(stream)
    return blocks, frames


# Eight frames of 8,192 bytes fill one of LZ4's block sizes, which noise then outgrows. Eight of
# 524,288 do the same to its largest.
@pytest.mark.parametrize("size", [4, 7056, 8192, 100_000, 524_288])
@pytest.mark.parametrize("kind", ["noise", "plain"])
def test_every_way_to_decode_gives_the_frames_that_were_stored(size, kind):
    spec = ObsSpec((View("screen", (1, 1, size)),), 3)
    blocks, frames = stored(size, kind)
    drawn = np.random.default_rng(1).choice(list(frames), (2, 7, 3))
    numbers = dict(zip(("obs", "next_obs"), drawn, strict=True))
    compressed = CompressedFrames(blocks, numbers)
    once, indices = compressed.distinct(spec, lambda shape: np.empty(shape, np.uint8))
    assert len(once) == len(np.unique(drawn))
    with ThreadPoolExecutor(2) as pool:
        ways = [
            compressed.stacked(spec),
            compressed.stacked(spec, pool),
            CompressedFrames(blocks, numbers, rows_share_blocks=True).stacked(spec),
            {name: once[index] for name, index in indices.items()},
        ]
    for name, wanted in numbers.items():
        expected = np.array([[frames[number] for number in row] for row in wanted])
        for arrays in ways:
            assert np.array_equal(arrays[name], expected)
            assert arrays[name].flags.c_contiguous and arrays[name].flags.writeable
