"""These functions are A2C's maths, in fp32. Losses come back unreduced."""

from typing import NamedTuple

import torch
from torch import Tensor

from playfield.learners.a2c.config import A2CConfig


class Targets(NamedTuple):
    """A loss gets these about B steps, each (B,). Values and advantages are in the head's units."""

    action: Tensor
    log_prob: Tensor  # of that action, at the start of the update
    advantage: Tensor
    value: Tensor  # the target of the value head
    mask: Tensor  # false for a row that is no step, which the learner leaves out of the mean


def actor_critic_terms(
    config: A2CConfig, log_probs: Tensor, values: Tensor, targets: Targets
) -> dict[str, Tensor]:
    """Return each step's `loss` and its three terms, from `log_probs` (B, A) and `values` (B,)."""
    log_prob = log_probs.gather(1, targets.action[:, None])[:, 0]
    policy = policy_loss(log_prob, targets.log_prob, targets.advantage, config.clip_ratio)
    value = (values - targets.value).square()
    bonus = entropy(log_probs)
    loss = policy + config.value_weight * value - config.entropy_weight * bonus
    return {"loss": loss, "policy_loss": policy, "value_loss": value, "entropy": bonus}


@torch.no_grad()
def vtrace_advantages(
    values: Tensor, rewards: Tensor, discounts: Tensor, rhos: Tensor, gae_lambda: float
) -> Tensor:
    """Return V-trace's advantages (Espeholt et al. 2018), which with every rho at 1 are GAE's
    (Schulman et al. 2016).

    `values` is (T + 1, N). The rest are (T, N), about the step from t to t + 1: `discounts` is 0
    after a termination, and `rhos` is the learner's probability of the action over the actor's,
    capped at 1. A rho of 0 leaves a step out, so that the one before it bootstraps.

    With both of V-trace's caps at 1, one quantity serves twice: the result (T, N) is the weighted
    advantage of the policy gradient, and adding `values[:-1]` to it gives the value target.
    """
    result = rhos * (rewards + discounts * values[1:] - values[:-1])
    traces = rhos * discounts * gae_lambda
    for t in reversed(range(len(result) - 1)):
        result[t].addcmul_(traces[t], result[t + 1])
    return result


def policy_loss(log_prob: Tensor, log_prob_start: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Return PPO's clipped objective (Schulman et al. 2017), negated. All are (B,).

    The ratio is to the policy at the start of this update. In the first gradient step it is 1, and
    the gradient is then exactly that of -advantage * log_prob.
    """
    assert log_prob.shape == advantage.shape  # (B, 1) against (B,) would erase credit assignment
    ratio = (log_prob - log_prob_start.detach()).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def entropy(log_probs: Tensor) -> Tensor:
    """Return the entropy (B,) of each row of `log_probs` (B, A)."""
    return -(log_probs.exp() * log_probs).sum(1)
