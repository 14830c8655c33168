"""These functions are Rainbow's maths, in fp32. Losses come back unreduced, with new priorities.

`reward` (B,) is the discounted reward from t to t+n. `discount` (B,) multiplies the value at t+n:
gamma to the number of steps taken, or zero after a termination.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Transitions(NamedTuple):
    """A loss gets these about B transitions. Values and rewards are all in the network's unit.

    `q_values`, `q_taken` and `logits` carry the gradient. Without a distribution there is one atom.
    """

    action: Tensor  # (B,)
    reward: Tensor  # (B,)
    discount: Tensor  # (B,)
    all_logits: Tensor  # (B, A, atoms), of the online network
    next_all_logits: Tensor  # (B, A, atoms), of the target network at t+n
    next_action: Tensor  # (B,), the greedy one there
    support: Tensor | None  # (atoms,), or None with --no-distributional

    @property
    def logits(self) -> Tensor:
        """Return the online network's logits (B, atoms) for the action that was taken."""
        return pick(self.all_logits, self.action)

    @property
    def next_logits(self) -> Tensor:
        """Return the target network's logits (B, atoms) for the next action."""
        return pick(self.next_all_logits, self.next_action)

    @property
    def q_values(self) -> Tensor:
        """Return the online network's values (B, A) of all actions."""
        return expected_values(self.all_logits, self.support)

    @property
    def q_taken(self) -> Tensor:
        """Return the online network's value (B,) of the action that was taken."""
        return expected_values(self.logits, self.support)

    @property
    def next_q(self) -> Tensor:
        """Return the target network's value (B,) of the next action."""
        return expected_values(self.next_logits, self.support)


def pick(logits: Tensor, action: Tensor) -> Tensor:
    """Take one action's atoms, from (B, A, atoms) and (B,) to (B, atoms)."""
    return logits.gather(1, action[:, None, None].expand(-1, 1, logits.shape[2])).squeeze(1)


def expected_values(logits: Tensor, support: Tensor | None) -> Tensor:
    """Return the expected returns (...) of distributions (..., atoms)."""
    return logits.squeeze(-1) if support is None else (logits.softmax(-1) * support).sum(-1)


def project(values: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Move the masses `probs` at `values`, both (B, K), onto an ascending `support` (atoms,).

    Each is split between the two atoms around it so that its mean is kept (Bellemare et al. 2017).
    Mass beyond an end goes to that end.
    """
    upper = torch.bucketize(values, support).clamp_(1, len(support) - 1)
    lower = upper - 1
    below, above = support.take(lower), support.take(upper)
    upper_mass = probs * ((values - below) / (above - below)).clamp_(0, 1)
    projected = probs.new_zeros(len(probs), len(support))
    return projected.scatter_add_(1, lower, probs - upper_mass).scatter_add_(1, upper, upper_mass)


def categorical_loss(
    logits: Tensor, next_logits: Tensor, reward: Tensor, discount: Tensor, support: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy and the KL divergence (B,), from the chosen actions' logits (B,
    atoms)."""
    with torch.no_grad():
        shifted = reward[:, None] + discount[:, None] * support
        target = project(shifted, next_logits.softmax(-1), support)
    cross_entropy = -(target * logits.log_softmax(-1)).sum(-1)
    return cross_entropy, cross_entropy.detach() + torch.xlogy(target, target).sum(-1)


def huber_loss(
    q_taken: Tensor, next_q: Tensor, reward: Tensor, discount: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the Huber loss and absolute TD error (B,), from the chosen actions' values (B,)."""
    target = reward + discount * next_q.detach()
    return F.huber_loss(q_taken, target, reduction="none"), (target - q_taken.detach()).abs()


def importance_weights(probability: Tensor, least: Tensor, beta: float) -> Tensor:
    """Return (N P)^-beta over that of the batch's `least` P, in which N cancels (Schaul et al.
    2016)."""
    return (least / probability) ** beta
