"""A loss that is not finite ends the run, unless it is a passing overflow of fp16."""

import math

import numpy as np

from playfield.replay.common.errors import LearnerError

# Each overflow halves the loss scale, which doubles only after this many good updates. With
# frequent overflows it would sink until the gradients were all zero.
GROWTH_UPDATES = 2000
MAX_OVERFLOWS = 10


class DivergenceCheck:
    """This judges the mean loss of each call. In fp16 the optimizer skips an update that has
    overflowed, so the learner is whole after it."""

    def __init__(self, precision: str) -> None:
        self._may_overflow = precision == "fp16"
        self._overflows = 0
        self._good_updates = 0  # since the last overflow

    def check(self, loss: float, updates: int) -> None:
        """Raise LearnerError if training cannot go on after these updates."""
        if math.isfinite(loss):
            self._good_updates += updates
            if self._good_updates >= GROWTH_UPDATES:
                self._overflows = 0
            return
        if not self._may_overflow:
            raise LearnerError(f"the loss became {loss}; try a lower learning_rate")
        self._good_updates = 0
        self._overflows += 1
        if self._overflows > MAX_OVERFLOWS:
            raise LearnerError(
                "the loss keeps overflowing in fp16; try --precision bf16 or fp32, or a lower "
                "learning_rate"
            )

    def usable(self, priorities: np.ndarray) -> np.ndarray:
        """Return the priorities, with the mean of the others for any that have overflowed."""
        is_finite = np.isfinite(priorities)
        if not self._may_overflow or is_finite.all():
            return priorities
        return np.where(
            is_finite, priorities, priorities[is_finite].mean() if is_finite.any() else 1
        )
