"""These functions are Rainbow's maths, in fp32. Losses come back unreduced, with new priorities.

`reward` (B,) is the discounted reward from t to t+n. `discount` (B,) multiplies the value at t+n:
gamma to the number of steps taken, or zero after a termination.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from playfield.learners.rainbow.config import RainbowConfig


class Transitions(NamedTuple):
    """A loss gets these about B transitions. Values and rewards are all in the network's unit.

    `q_values`, `q_taken` and `logits` carry the gradient. Without a `support`, logits are values:
    the quantiles at `fractions`, or with --no-distributional one Q-value.
    """

    action: Tensor  # (B,)
    reward: Tensor  # (B,)
    discount: Tensor  # (B,)
    all_logits: Tensor  # (B, A, atoms), of the online network
    next_all_logits: Tensor  # (B, A, atoms), of the target network at t+n
    next_action: Tensor  # (B,), the greedy one there
    support: Tensor | None  # (atoms,)
    fractions: Tensor | None = None  # (B, quantiles), of `all_logits`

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
    return logits.mean(-1) if support is None else (logits.softmax(-1) * support).sum(-1)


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


def quantile_loss(
    quantiles: Tensor, next_quantiles: Tensor, reward: Tensor, discount: Tensor, fractions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the quantile Huber loss (Dabney et al. 2018) and the mean absolute TD error (B,), from
    the chosen actions' quantiles. Those at t are at `fractions`, and all are (B, N)."""
    targets = reward[:, None] + discount[:, None] * next_quantiles.detach()
    errors = targets[:, None, :] - quantiles[:, :, None]  # (B, fraction, target)
    weights = (fractions[:, :, None] - (errors < 0).float()).abs()
    huber = F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    return (weights * huber).mean(2).sum(1), errors.detach().abs().mean((1, 2))


@torch.no_grad()
def with_munchausen(step: Transitions, weight: float, temperature: float) -> Transitions:
    """Return the transitions with Munchausen's targets (Vieillard et al. 2020).

    The policy is softmax(Q / temperature). The reward gains its scaled log-probability of the
    action, and its entropy at t+n. Its mixture of the next actions becomes the only next action.
    """
    log_policy = (step.q_values / temperature).log_softmax(1)
    log_taken = log_policy.gather(1, step.action[:, None])[:, 0]
    bonus = weight * (temperature * log_taken).clamp(-1, 0)
    next_q_values = expected_values(step.next_all_logits, step.support)
    next_log_policy = (next_q_values / temperature).log_softmax(1)[..., None]
    next_policy = next_log_policy.exp()
    entropy = -(next_policy * next_log_policy).sum((1, 2))
    if step.support is None:
        mixture = (next_policy * step.next_all_logits).sum(1, keepdim=True)
    else:
        joint = next_log_policy + step.next_all_logits.log_softmax(2)
        mixture = joint.logsumexp(1, keepdim=True)
    return step._replace(
        reward=step.reward + bonus + step.discount * temperature * entropy,
        next_all_logits=mixture,
        next_action=torch.zeros_like(step.next_action),
    )


def rainbow_loss(config: RainbowConfig, step: Transitions) -> tuple[Tensor, Tensor]:
    """Return each transition's loss and its new priority (B,), as the settings ask."""
    if config.munchausen:
        step = with_munchausen(step, config.munchausen, config.munchausen_temperature)
    reward, discount = step.reward, step.discount
    if step.fractions is not None:
        return quantile_loss(step.logits, step.next_logits, reward, discount, step.fractions)
    if step.support is None:
        return huber_loss(step.q_taken, step.next_q, reward, discount)
    return categorical_loss(step.logits, step.next_logits, reward, discount, step.support)


def importance_weights(probability: Tensor, least: Tensor, beta: float) -> Tensor:
    """Return (N P)^-beta over that of the batch's `least` P, in which N cancels (Schaul et al.
    2016)."""
    return (least / probability) ** beta
