"""The network and its recurrent play, against a transcription of the formulas."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.interfaces import ActorContext, TimeStep
from playfield.learners.core import factories
from playfield.learners.core.config.build import build_config
from playfield.learners.core.device import LearnerContext, set_up
from playfield.learners.core.weights import to_arrays
from playfield.learners.dt_rwkv import learner as learner_module
from playfield.learners.dt_rwkv.network import DecisionNetwork
from playfield.learners.dt_rwkv.policy import positions

from helpers import one_view

SPEC = EnvSpec(one_view((2,), 1), 3, False, {})
SMALL = {"algo": "dt-rwkv", "hidden_units": 8, "width": 6, "blocks": 3, "window_steps": 6}
SMALL |= {"longest_steps": 14, "steps_per_timestep": 2, "return_unit": 2, "target_return": 15}
SMALL |= {"precision": "fp32", "dropout": 0, "warmup_updates": 0, "temperature": 1}


def make_learner(device="cpu", scrambled=True, **settings):
    config = build_config(SMALL | settings)
    context = LearnerContext(SPEC, 0, torch.device(device), set_up(device, config.precision, 1))
    learner = factories.make_learner(config, context)
    if scrambled:  # the first weights have zeros, which would hide most paths
        torch.manual_seed(0)
        learner.network.return_range.copy_(torch.tensor([-100, 100]))
        for parameter in learner.network.parameters():
            parameter.data.add_(0.4 * torch.randn(parameter.shape).to(device))
    return learner, config


def make_batch(size=4, steps=6, seed=0):
    torch.manual_seed(seed)
    return {
        "frames": torch.randn(size, steps, 2).view(torch.uint8),
        "action": torch.randint(3, (size, steps)),
        "return_to_go": 5 * torch.randn(size, steps),
        "timestep": torch.randint(12, (size, 1)) + torch.arange(steps),
        "mask": torch.arange(steps) < torch.randint(2, steps + 1, (size, 1)),
    }


@torch.no_grad()
def logits_of(runner, timestep, state):
    return runner.policy.logits(*runner._inputs(timestep, state))[0]


def slow_block(block, xs):
    def mixed(layer, tokens, t):
        before = tokens[t - 1] if t else 0
        return layer.linear(layer.mix * tokens[t] + (1 - layer.mix) * before)

    steps, seen = range(len(xs)), [block.time_norm(x) for x in xs]
    k, v = ([mixed(layer, seen, t) for t in steps] for layer in (block.key, block.value))
    w, out = block.time_decay.exp(), []
    for t in steps:
        weights = [(k[i] - (t - 1 - i) * w).exp() for i in range(t)]
        weights.append((block.time_first + k[t]).exp())
        mean = sum(weight * v[i] for i, weight in enumerate(weights)) / sum(weights)
        out.append(xs[t] + block.output(mixed(block.receptance, seen, t).sigmoid() * mean))
    seen = [block.channel_norm(x) for x in out]
    return [
        out[t]
        + mixed(block.channel_receptance, seen, t).sigmoid()
        * block.channel_value(mixed(block.channel_key, seen, t).relu() ** 2)
        for t in steps
    ]


@torch.no_grad()
def test_logits_follow_the_formulas():
    (learner, _), batch = make_learner(), make_batch(2)
    net = learner.network
    for row, actual in enumerate(learner.logits(batch)):
        seen, xs = net.see(batch["frames"][row, :, None]), []
        for t in range(6):
            to_go = (net.return_weight * batch["return_to_go"][row, t] / 2 + net.return_bias).tanh()
            tokens = to_go, seen[t], net.action[batch["action"][row, t]].tanh()
            when = net.timestep[min(batch["timestep"][row, t] // 2, 6)]
            xs += [token + net.position[t, kind] + when for kind, token in enumerate(tokens)]
        for block in net.blocks:
            xs = slow_block(block, xs)
        expected = net.head(net.norm(torch.stack(xs[1::3])))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("t", range(6))
def test_no_prediction_sees_its_own_action_or_the_future(t):
    (learner, _), batch, other = make_learner(), make_batch(), make_batch(seed=1)
    other["action"] = (batch["action"] + 1) % 3
    before = learner.logits(batch)
    for name, first_moved in (("action", t + 1), ("frames", t), ("return_to_go", t)):
        changed = torch.cat([batch[name][:, :t], other[name][:, t:]], 1)
        moved = (learner.logits(batch | {name: changed}) != before).any(2).any(0)
        assert moved.tolist() == [step >= first_moved for step in range(6)]


@pytest.mark.parametrize("window_steps", [1, 2, 5, 6])
def test_stepwise_logits_equal_those_of_the_whole_window(window_steps):
    """Over several windows and episodes, past the last timestep, with envs out of step."""
    learner, config = make_learner(window_steps=window_steps)
    policy = factories.make_runner(config, SPEC, ActorContext(0, 1))
    policy.load(learner.weights())
    rng, state, games = np.random.default_rng(0), policy.initial_state(3), [[], [], []]
    actions = np.zeros(3, np.int64)
    for now in range(30):
        obs = rng.normal(size=(3, 1, 2)).astype("f4").view(np.uint8)
        now = TimeStep(obs, rng.normal(size=3), now % np.array([30, 8, 2]) == 0, actions)
        logits = logits_of(policy, now, state)
        actions, _, state = policy.act(now, state)
        for env, game in enumerate(games):
            if now.is_first[env]:
                game.clear()
            to_go = game[-1][2] - now.reward[env] if game else 15
            game.append((obs[env, 0], actions[env], np.float32(to_go), len(game)))
            context = positions(torch.tensor([len(game) - 1]), window_steps).max().item() + 1
            assert min(len(game), window_steps // 2 + 1) <= context <= window_steps
            columns = (torch.tensor(np.array([c])) for c in zip(*game[-context:], strict=True))
            batch = dict(
                zip(("frames", "action", "return_to_go", "timestep"), columns, strict=True)
            )
            expected = learner.logits(batch | {"mask": batch["action"]})[0, -1].detach()
            np.testing.assert_allclose(logits[env], expected, atol=1e-4)
    assert {k: v.shape for k, v in state.items()} == {
        k: v.shape for k, v in policy.initial_state(3).items()
    }


@pytest.mark.parametrize(
    ("clips", "expected"), [(0, [15, 14, 12, 9, 5]), (1, [15, 14, 13, 12, 11])]
)
def test_the_return_falls_by_each_reward_in_the_units_of_the_data(clips, expected):
    policy = factories.make_runner(
        build_config(SMALL), EnvSpec(SPEC.obs, 3, clips, {}), ActorContext(0, 1)
    )
    state, asked = policy.initial_state(1), []
    for reward in [0, 1, 2, 3, 4] * 2:
        now = TimeStep(
            np.zeros((1, 1, 8), np.uint8),
            np.array([reward]),
            np.array([not reward]),
            np.zeros(1, np.int64),
        )
        state = policy.act(now, state).state
        asked += state["return_to_go"].tolist()
    assert asked == expected * 2


@pytest.mark.parametrize("temperature", [0, 0.5, 1])
def test_actions_are_drawn_at_the_temperature(temperature):
    learner, config = make_learner(temperature=temperature)
    policy = factories.make_runner(config, SPEC, ActorContext(0, 1))
    policy.load(learner.weights())
    now = TimeStep(
        np.zeros((4000, 1, 8), np.uint8),
        np.zeros(4000),
        np.ones(4000, bool),
        np.zeros(4000, np.int64),
    )
    logits = logits_of(policy, now, policy.initial_state(4000))[0]
    shares = np.bincount(policy.act(now, policy.initial_state(4000)).action, minlength=3) / 4000
    np.testing.assert_allclose(shares, (logits / max(temperature, 1e-9)).softmax(0), atol=0.03)


def test_each_block_starts_from_the_values_of_its_own_depth():
    blocks = make_learner(scrambled=False)[0].network.blocks
    for layer, block in enumerate(blocks):
        a, b, c = layer / 2, 1 - layer / 3, 4
        expected = [-5 + 8 * (c / 5) ** (0.7 + 1.3 * a), math.log(0.3) + 0.5, (c / 6) ** b]
        expected += [(c / 6) ** b + 0.3 * a, (c / 6) ** (b / 2), (c / 6) ** b, (c / 6) ** b]
        actual = [
            p[c].item() for n, p in block.named_parameters() if p.ndim == 1 and "norm" not in n
        ]
        assert actual == pytest.approx(expected, abs=1e-5)
        drawn = {n.split(".")[0] for n, p in block.named_parameters() if p.ndim == 2 and p.any()}
        assert drawn == {"value", "channel_key"}


def test_the_reference_has_the_published_sizes():
    config = build_config({"algo": "dt-rwkv", "preset": "reference", "longest_steps": 3000})
    atari = EnvSpec(one_view((1, 84, 84), 4), 6, False, {})
    with torch.device("meta"):
        net = DecisionNetwork(config.model_copy(update={"return_unit": 1}), atari)
    assert sum(p.numel() for p in net.blocks.parameters()) == 12 * (13 * 512**2 + 11 * 512)
    assert (net.state.in_features, net.position.shape) == (3136, (50, 3, 512))
    assert (len(net.timestep), config.batch_size, config.target_return) == (3000, 128, 20)


def test_every_parameter_is_trained():
    learner, _ = make_learner(scrambled=False)
    before = to_arrays(dict(learner.network.named_parameters()))
    for seed in range(4):
        learner.learn(make_batch(seed=seed), 0)
    assert [name for name, old in before.items() if (learner.weights()[name] == old).all()] == []


def test_the_loss_is_the_mean_over_real_steps_however_the_batch_is_cut(monkeypatch):
    batch, gradients = make_batch(), []
    for piece_steps in (1000, 6):
        monkeypatch.setattr(learner_module, "_CPU_STEPS", piece_steps)
        learner, _ = make_learner(center_inputs=False, max_grad_norm=None, logit_penalty=0.1)
        logits = learner.logits(batch)[batch["mask"]]
        loss = F.cross_entropy(logits, batch["action"][batch["mask"]])
        total = loss + 0.1 * logits.amax(1).square().mean()
        gradients.append(torch.autograd.grad(total, learner.network.parameters()))
        with learner.evaluating():
            assert learner.validate([batch])["loss"] == pytest.approx(loss.item())
        assert learner.learn(batch, 0)["loss"] == pytest.approx(loss.item())
        actual = [parameter.grad for parameter in learner.network.parameters()]
        torch.testing.assert_close(actual, gradients[0])


def test_a_return_beyond_those_trained_on_counts_as_the_nearest():
    (learner, _), batch = make_learner(), make_batch()
    learner.network.return_range.zero_()
    learner.learn(batch, 0)

    def logits(value):
        return learner.logits(batch | {"return_to_go": torch.full((4, 6), float(value))})

    low, high = batch["return_to_go"].aminmax()
    assert torch.equal(logits(high + 9), logits(high)) and torch.equal(logits(low - 9), logits(low))
    assert not torch.equal(logits(high - 1), logits(high))


def test_a_hidden_return_changes_nothing():
    (learner, _), batch = make_learner(use_return=False), make_batch()
    assert torch.equal(
        learner.logits(batch), learner.logits(batch | {"return_to_go": -batch["return_to_go"]})
    )


def test_the_rate_falls_along_one_half_of_a_cosine():
    config = build_config(SMALL | {"learning_rate": 1, "final_rate_fraction": 0.1})
    assert [config.lr_at(x) for x in (0, 0.5, 1, 1.7)] == pytest.approx([1, 0.55, 0.1, 0.1])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_update_reads_nothing_back(precision, no_read_back):
    (learner, _), batch = make_learner(precision=precision, dropout=0.1), make_batch()
    learner.learn(batch, 0)
    with no_read_back:
        loss = learner.learn(batch, 0)["loss"]
    assert loss.dtype == torch.float32 and 0 < loss < 10


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_learns_as_the_cpu_does_without_waiting():
    (gpu, _), (cpu, _), batch = make_learner("cuda"), make_learner(), make_batch()
    there = {name: each.cuda() for name, each in batch.items()}
    losses = [gpu.learn(there, 0)["loss"]]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses.append(gpu.learn(there, 0)["loss"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = [cpu.learn(batch, 0)["loss"].item() for _ in range(2)]
    assert [loss.item() for loss in losses] == pytest.approx(expected, rel=1e-2)
