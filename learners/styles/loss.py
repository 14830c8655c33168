"""These are both stages' maths, for G groups of S steps and K heads. Losses come back unreduced.

`log_p` (G, S, K) is each head's log-probability of the action taken, and `mask` (G, S) leaves out
padding. Nothing is clamped, so an unlikely action keeps its gradient.
"""

import torch
from torch import Tensor


def taken(log_probs: Tensor, action: Tensor) -> Tensor:
    """Return `log_p`, from `log_probs` (G, S, K, A) and `action` (G, S)."""
    return log_probs.gather(3, action[..., None, None].expand(*log_probs.shape[:3], 1))[..., 0]


def evidence(log_p: Tensor, mask: Tensor, posterior: str) -> Tensor:
    """Return logits (G, K), whose softmax is each group's style vector. They have no gradient."""
    log_p = log_p.detach()
    if posterior == "product":
        return (log_p * mask[..., None]).sum(1)
    return log_p.masked_fill(~mask[..., None], -torch.inf).logsumexp(1)


def mixture_loss(log_p: Tensor, log_z: Tensor) -> Tensor:
    """Return -log sum_k z_k p_k for each step (G, S), with `log_z` (G, K)."""
    return -(log_p + log_z[:, None]).logsumexp(2)


def step_weights(advantage: Tensor, mask: Tensor) -> Tensor:
    """Return the softmax over each group (G, S), times its size so that equal advantages give 1."""
    return advantage.masked_fill(~mask, -torch.inf).softmax(1) * mask.sum(1, keepdim=True)


def weighted_loss(log_p: Tensor, z: Tensor, weights: Tensor) -> Tensor:
    """Return -w sum_k z_k log p_k for each step (G, S), with `z` (G, K)."""
    return -weights * (log_p * z[:, None]).sum(2)


def n_step_return(
    rewards: Tensor, reach: Tensor, not_terminated: Tensor, later_value: Tensor, gamma: float
) -> Tensor:
    """Return the n-step returns (G, S), from the `rewards` (G, S, n) that follow each step and the
    value `reach` steps on."""
    discounts = gamma ** torch.arange(rewards.shape[2], device=rewards.device)
    return (rewards * discounts).sum(2) + gamma**reach * not_terminated * later_value


def pairwise_kl(log_probs: Tensor) -> Tensor:
    """Return the mean (...) of KL(p_i, p_j) over all heads i and j that differ in (..., K, A)."""
    heads = log_probs.shape[-2]
    gaps = heads * log_probs - log_probs.sum(-2, keepdim=True)
    return (log_probs.exp() * gaps).sum((-2, -1)) / max(heads * (heads - 1), 1)
