import numpy as np
import pytest
import torch

from playfield.learners.a2c import loss


def random_rollout(seed, steps=7, envs=3):
    torch.manual_seed(seed)
    values = torch.randn(steps + 1, envs, dtype=torch.float64)
    rewards, log_rhos = torch.randn(2, steps, envs, dtype=torch.float64)
    return values, rewards, 0.9 * (torch.rand(steps, envs) > 0.2).double(), log_rhos


@pytest.mark.parametrize("gae_lambda", [0, 0.7, 1])
@pytest.mark.parametrize("seed", range(3))
def test_targets_equal_the_papers_sum(seed, gae_lambda):
    values, rewards, discounts, log_rhos = random_rollout(seed)
    rhos = log_rhos.exp().clamp(max=1)
    deltas = rhos * (rewards + discounts * values[1:] - values[:-1])
    expected = [
        sum((discounts * gae_lambda * rhos)[s:t].prod(0) * deltas[t] for t in range(s, len(rhos)))
        for s in range(len(rhos))
    ]
    actual = loss.vtrace_advantages(values, rewards, discounts, rhos, gae_lambda)
    torch.testing.assert_close(actual, torch.stack(expected))


def test_targets_and_advantages_equal_rllibs_vtrace():
    from ray.rllib.algorithms.impala.torch.vtrace_torch_v2 import vtrace_torch

    values, rewards, discounts, log_rhos = (each.float() for each in random_rollout(0))
    targets, advantages = vtrace_torch(
        target_action_log_probs=log_rhos,
        behaviour_action_log_probs=torch.zeros_like(log_rhos),
        discounts=discounts,
        rewards=rewards,
        values=values[:-1],
        bootstrap_values=values[-1],
    )
    ours = loss.vtrace_advantages(values, rewards, discounts, log_rhos.exp().clamp(max=1), 1)
    torch.testing.assert_close((ours + values[:-1], ours), (targets, advantages))


def test_on_policy_at_lambda_1_the_target_is_the_discounted_return():
    rewards, values = torch.tensor([[1.0], [2], [4]]), torch.tensor([[5.0], [-3], [7], [16]])
    result = loss.vtrace_advantages(values, rewards, torch.full((3, 1), 0.5), torch.ones(3, 1), 1)
    assert (result + values[:-1]).ravel().tolist() == [1 + 1 + 1 + 2, 2 + 2 + 4, 4 + 8]


def test_each_action_gets_its_own_advantage_as_its_gradient():
    log_prob, advantage = torch.randn(4, requires_grad=True), torch.tensor([1.0, -2, 0, 3])
    loss.policy_loss(log_prob, log_prob, advantage, 0.1).sum().backward()
    assert torch.equal(log_prob.grad, -advantage)
    with pytest.raises(AssertionError):
        loss.policy_loss(log_prob, log_prob, advantage[:, None], 0.1)


def test_the_clip_stops_only_moves_that_went_far_enough():
    log_prob = torch.tensor([1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    loss.policy_loss(log_prob, torch.zeros(4), torch.tensor([1.0, 1, -1, -1]), 0.2).sum().backward()
    assert log_prob.grad.tolist() == pytest.approx([0, -0.5, 1.5, 0])


def test_entropy():
    log_probs = torch.tensor([[0.0, 0, 0, 0], [0, -200, -200, 0]]).log_softmax(1)
    assert loss.entropy(log_probs).tolist() == pytest.approx(np.log([4, 2]))
