"""Independent seeds for every use of randomness in a run."""

import zlib

import numpy as np


def derive(seed: int, purpose: str, *indices: int) -> int:
    """A seed in [0, 2^31), the range of ALE's. Hashing keeps neighbouring runs unrelated."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices))
    return int(sequence.generate_state(1)[0] >> 1)
