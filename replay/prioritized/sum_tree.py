"""A sum tree samples in proportion to a weight, for a whole batch at a time."""

import math

import numpy as np

# A wide tree has few levels, and each level costs a few NumPy calls whatever the batch.
FAN_OUT = 16


class SumTree:
    """The tree has a weight at each leaf, and the sum of its children at each other node.

    Parents are recomputed from their children, never adjusted, so rounding cannot build up.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # leaves first; each is (parents, FAN_OUT)
        while not self._levels or size > 1:
            size = math.ceil(size / FAN_OUT)
            self._levels.append(np.zeros((size, FAN_OUT)))

    @property
    def total(self) -> float:
        """Return the sum of all weights."""
        return float(self._levels[-1].sum())

    def get(self, leaves: np.ndarray) -> np.ndarray:
        """Return the weights of these leaves."""
        return self._levels[0].take(leaves)

    def set(self, leaves: np.ndarray, weights: np.ndarray | float) -> None:
        """Set the weights of these leaves. Of those given for a repeated leaf, the last holds."""
        if not np.all(np.isfinite(weights) & (np.asarray(weights) >= 0)):
            raise ValueError("priorities must be finite and not negative")
        nodes = leaves
        for level in self._levels:
            level.ravel()[nodes] = weights
            # Summing a parent several times is quicker than finding the distinct ones.
            nodes = nodes // FAN_OUT if len(nodes) < len(level) else np.arange(len(level))
            weights = level.take(nodes, 0).sum(axis=1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """Return the leaves at these fractions of the cumulative weight, never one of weight 0."""
        if len(fractions) and self.total == 0:
            raise ValueError("cannot sample from an empty tree")
        rest = fractions * self.total
        draws = np.arange(len(fractions))
        nodes = np.zeros(len(fractions), np.int64)
        for level in reversed(self._levels):
            if len(level) < len(nodes):
                ends = level.cumsum(axis=1).take(nodes, 0)
            else:
                ends = level.take(nodes, 0).cumsum(axis=1)
            # Rounding can leave `rest` at or past the last end, beyond which leaves are empty.
            rest = np.minimum(rest, np.nextafter(ends[:, -1], 0))
            child = (ends > rest[:, None]).argmax(axis=1)
            rest -= np.where(child > 0, ends[draws, child - 1], 0)
            nodes = nodes * FAN_OUT + child
        return nodes
