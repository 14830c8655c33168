"""Choosing actions from a policy's logits."""

import numpy as np


def draw(logits: np.ndarray, temperature: float, rng: np.random.Generator) -> np.ndarray:
    """From (N, A) to (N,), by softmax(logits / temperature); at 0 the likeliest.

    The largest logit after Gumbel noise is such a draw.
    """
    return np.asarray((logits + temperature * rng.gumbel(size=logits.shape)).argmax(1))
