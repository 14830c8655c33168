"""Rainbow's maths, in fp32. Losses come back unreduced, each with its new priority.

`returns` (B,) is the discounted reward from t to t+n. `discount` (B,) multiplies the value at t+n:
gamma to the number of steps taken, or zero after a termination.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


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
    logits_t: Tensor, logits_tpn: Tensor, returns: Tensor, discount: Tensor, support: Tensor
) -> tuple[Tensor, Tensor]:
    """Cross-entropy and KL divergence (B,), from the chosen actions' logits (B, atoms)."""
    with torch.no_grad():
        shifted = returns[:, None] + discount[:, None] * support
        target = project(shifted, logits_tpn.softmax(-1), support)
    cross_entropy = -(target * logits_t.log_softmax(-1)).sum(-1)
    return cross_entropy, cross_entropy.detach() + torch.xlogy(target, target).sum(-1)


def huber_loss(
    q_t: Tensor, q_tpn: Tensor, returns: Tensor, discount: Tensor
) -> tuple[Tensor, Tensor]:
    """Huber loss and absolute TD error (B,), from the chosen actions' values (B,)."""
    target = returns + discount * q_tpn.detach()
    return F.huber_loss(q_t, target, reduction="none"), (target - q_t.detach()).abs()


def importance_weights(probability: Tensor, least: Tensor, beta: float) -> Tensor:
    """(N P)^-beta over that of the batch's `least` P, in which N cancels (Schaul et al. 2016)."""
    return (least / probability) ** beta
