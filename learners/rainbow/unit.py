"""Rainbow learns values in a unit of its own, so that one setting suits rewards of any size.

Rewards are only divided by it. A shift would change what a longer life is worth.
"""

import torch
from torch import Tensor

from playfield.learners.core.data_parallel import DataParallel

LEAST_EXPONENT = -100
MOST_EXPONENT = 100
_MEMORY_UPDATES = 300
_COMMON = 0.75  # this and the next are quantiles of the targets' sizes
_NEARLY_ALL = 0.999


class UnitTracker:
    """The tracker keeps a histogram, by powers of two, of recent targets that had a reward."""

    def __init__(self, highest: float, device: torch.device, parallel: DataParallel) -> None:
        """`highest` is the largest value that the network can predict, in its unit."""
        self._highest = highest
        self._parallel = parallel
        # With fewer units than this, the network could not tell the common targets apart.
        self._least_common_units = 16 if highest > 100 else 4
        self.state = {
            "counts": torch.zeros(MOST_EXPONENT - LEAST_EXPONENT + 1, device=device),
            "bound": torch.zeros((), device=device),
        }

    def next_unit(self, unit: Tensor, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
        """Count a batch's targets, and return the unit to go on with, which is a power of two.

        Nearly all targets should fit half of the range. A rare reward that is far larger than the
        others is cut to the range, though, if fitting it would leave the common ones too small.
        """
        below = self._count(reward, discount, next_q).cumsum(0)

        def size_at(share: float) -> Tensor:
            return ((below < share * below[-1]).sum() + LEAST_EXPONENT).exp2()

        fits_all = (2 * size_at(_NEARLY_ALL) / self._highest).log2().ceil().exp2()
        wanted = torch.minimum(fits_all, size_at(_COMMON) / self._least_common_units)
        # The network must learn anew after each change, so the unit falls only if it is far off.
        changes = (below[-1] > 0) & ((wanted > unit) | (wanted < unit / 2))
        return torch.where(changes, wanted, unit)

    def _count(self, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
        # No value exceeds what the largest reward would add up to if it went on for ever. That
        # bound keeps overestimates from inflating the unit without end.
        counts = self.state["counts"]
        bound = self.state["bound"]
        for_ever = (reward.abs() / (1 - discount).clamp(min=1e-7)).max()
        bound.copy_(torch.maximum(bound, self._parallel.most(for_ever)))
        sizes = torch.minimum((reward + discount * next_q).abs(), bound)
        exponents = sizes.log2().ceil().nan_to_num().clamp(LEAST_EXPONENT, MOST_EXPONENT)
        batch = torch.zeros_like(counts)
        batch.scatter_add_(0, exponents.long() - LEAST_EXPONENT, (reward != 0).float())
        return counts.lerp_(self._parallel.total(batch), 1 / _MEMORY_UPDATES)
