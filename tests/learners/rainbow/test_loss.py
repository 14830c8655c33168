import numpy as np
import pytest
import torch

from playfield.learners.rainbow import loss

EVEN = torch.linspace(-10, 10, 51)
UNEVEN = torch.linspace(-3, 3, 21).sinh()


def slow_projection(values, probs, support):
    """Each atom takes mass through a tent that is 1 at the atom and 0 at its neighbours."""
    tents = np.eye(len(support))
    return torch.tensor(
        [
            [np.dot(np.interp(row, support, tent), masses) for tent in tents]
            for row, masses in zip(values.numpy(), probs.numpy(), strict=True)
        ],
        dtype=torch.float32,
    )


@pytest.mark.parametrize("support", [EVEN, UNEVEN])
def test_projection_matches_the_formula_and_keeps_the_mean(support):
    torch.manual_seed(0)
    probs = torch.randn(30, len(support)).softmax(-1)
    values = 4 * torch.randn(30, 1) + torch.rand(30, 1) * support
    projected = loss.project(values, probs, support)
    torch.testing.assert_close(projected, slow_projection(values, probs, support))
    clamped = values.clamp(support[0], support[-1])
    torch.testing.assert_close(projected @ support, (clamped * probs).sum(-1))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("support", [EVEN, UNEVEN])
def test_rows_sum_to_one_on_an_atom_and_beyond_the_support(support, mixed):
    targets = torch.cat([support, torch.tensor([-1e6, 1e6])])[:, None].repeat(1, len(support))
    probs = torch.rand_like(targets).softmax(-1)
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        projected = loss.project(targets, probs, support)
    eye = torch.eye(len(support))
    torch.testing.assert_close(projected, torch.cat([eye, eye[[0, -1]]]))


def test_categorical_loss_by_hand():
    support = torch.tensor([-1.0, 0.0, 1.0])
    logits_t = torch.tensor([[0.2, 0.3, 0.5]]).log().requires_grad_()
    logits_tpn = torch.tensor([[0.5, 0.25, 0.25]]).log().requires_grad_()
    half = torch.tensor([0.5])
    cross_entropy, kl = loss.categorical_loss(logits_t, logits_tpn, half, half, support)
    # The atoms move to 0, 0.5 and 1, so the target is (0, 0.5 + 0.125, 0.125 + 0.25).
    assert cross_entropy.item() == pytest.approx(-0.625 * np.log(0.3) - 0.375 * np.log(0.5))
    assert kl.item() == pytest.approx(0.625 * np.log(0.625 / 0.3) + 0.375 * np.log(0.375 / 0.5))
    cross_entropy.sum().backward()
    torch.testing.assert_close(logits_t.grad, torch.tensor([[0.2, 0.3 - 0.625, 0.5 - 0.375]]))
    assert logits_tpn.grad is None and not kl.requires_grad


def test_huber_loss_by_hand():
    q_t, q_tpn = (
        torch.tensor([5.5, 4.0], requires_grad=True),
        torch.full((2,), 10.0).requires_grad_(),
    )
    losses, errors = loss.huber_loss(q_t, q_tpn, torch.ones(2), torch.tensor([0.5, 0.0]))
    assert errors.tolist() == [0.5, 3]  # targets 6 when truncated, and 1 when terminated
    assert losses.tolist() == [0.5 * 0.5**2, 3 - 0.5]
    losses.sum().backward()
    assert q_tpn.grad is None


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_importance_weights_match_the_formula(beta):
    probability = torch.tensor([1e-7, 3e-6, 0.2])
    expected = (1e6 * probability) ** -beta
    torch.testing.assert_close(
        loss.importance_weights(probability, probability.min(), beta), expected / expected.max()
    )


def test_the_quantile_loss_matches_the_formula():
    torch.manual_seed(0)
    quantiles, following = (2 * torch.randn(4, size, requires_grad=True) for size in (3, 5))
    following = following.detach().requires_grad_()
    (reward, discount), fractions = torch.rand(2, 4), torch.rand(4, 3)
    expected, errors = torch.zeros(4), torch.zeros(4)
    for b, i, j in np.ndindex(4, 3, 5):
        error = reward[b] + discount[b] * following[b, j].item() - quantiles[b, i]
        huber = error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5
        expected[b] += (fractions[b, i] if error >= 0 else 1 - fractions[b, i]) * huber / 5
        errors[b] += abs(error.item()) / 15
    losses, priorities = loss.quantile_loss(quantiles, following, reward, discount, fractions)
    torch.testing.assert_close((losses, priorities), (expected, errors))
    ours, to_target = torch.autograd.grad(losses.sum(), (quantiles, following), allow_unused=True)
    torch.testing.assert_close(ours, torch.autograd.grad(expected.sum(), quantiles)[0])
    assert to_target is None


@pytest.mark.parametrize(("outputs", "support"), [(1, None), (5, None), (21, UNEVEN)])
@pytest.mark.parametrize("temperature", [0.03, 1])
def test_munchausens_target_matches_the_formula(outputs, support, temperature):
    torch.manual_seed(0)
    logits, next_logits = torch.randn(2, 16, 3, outputs, dtype=torch.float64)
    reward, discount = torch.rand(2, 16, dtype=torch.float64)
    action = torch.randint(3, (16,))
    step = loss.Transitions(
        action, reward, discount, logits.requires_grad_(), next_logits, action, support
    )
    changed = loss.with_munchausen(step, 0.9, temperature)
    q, next_q = (loss.expected_values(x, support).detach().numpy() for x in (logits, next_logits))
    for b in range(16):
        pi, next_pi = (np.exp(x[b] / temperature) for x in (q, next_q))
        pi, next_pi = pi / pi.sum(), next_pi / next_pi.sum()
        bonus = 0.9 * np.clip(temperature * np.log(pi[action[b]]), -1, 0)
        # Quantiles are mixed one by one. Of a mixture of atoms, the mean is checked.
        values = next_logits[b].numpy() if support is None else next_q[b, :, None]
        soft = sum(p * (v - temperature * np.log(p)) for p, v in zip(next_pi, values, strict=True))
        mixed = changed.next_logits[b] if support is None else changed.next_q[b, None]
        expected = reward[b].item() + bonus + discount[b].item() * soft
        np.testing.assert_allclose(changed.reward[b] + discount[b] * mixed, expected, atol=1e-9)
    assert not changed.reward.requires_grad and changed.q_taken.requires_grad
