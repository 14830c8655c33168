"""Every use of randomness in a run gets an independent seed."""

import zlib

import numpy as np

SEED_LIMIT = 2**31  # ALE takes no larger seed


def derive(seed: int, purpose: str, *indices: int) -> int:
    """Return a seed below SEED_LIMIT. Hashing keeps neighbouring runs unrelated."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices))
    return int(sequence.generate_state(1)[0] >> 1)
