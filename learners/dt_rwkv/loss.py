"""DT-RWKV's loss is the cross-entropy of each window's actions.

In fine-tuning, the agent imitates those of its own that did better than usual (Oh et al. 2018).
Imitating all would teach it nothing new. Pushing down the worse ones is unstable, since an episode
is thousands of steps old by the time that it ends.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from playfield.learners.dt_rwkv.config import DecisionConfig

# Together these make the mean weight of the agent's own steps nearly 1.
_OWN_WEIGHT = 2
_MOST_ADVANTAGE = 3


def imitation_loss(config: DecisionConfig, logits: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Return each step's loss (B, T), from its `logits` (B, T, A)."""
    losses = _cross_entropy(logits, batch["action"])
    if config.offline:
        return losses
    as_played = _cross_entropy(logits / config.explore_temperature, batch["action"])
    weights = _OWN_WEIGHT * batch["advantage"].clamp(0, _MOST_ADVANTAGE)
    return torch.where(batch["own"], weights * as_played, losses)


def _cross_entropy(logits: Tensor, action: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), action.flatten(), reduction="none").view_as(action)
