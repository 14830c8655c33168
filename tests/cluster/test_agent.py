"""A loaded agent, in a user's own loop and as a torch module."""

import copy
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import playfield

from helpers import played_dataset
from tiny import TINY, TINY_A2C, TINY_CURIOSITY, TINY_DT, TINY_STYLES, keywords

PONG = {"env": "PongNoFrameskip-v4", "envs_per_actor": 2}
RUNS = {
    "cue": (TINY, {"steps": 2500}),
    "scattered": (TINY, {"env": "fixtures:Scattered-v0", "steps": 500}),
    "hexagon": (TINY, {"env": "hexagon", "steps": 500}),
    "pong": (TINY, PONG | {"steps": 500}),
    "a2c": (TINY_A2C, PONG | {"steps": 200}),
    "tally": (TINY_A2C, {"env": "fixtures:Tally-v0", "steps": 6000, "reward_scale": 100}),
    "curiosity": (TINY_CURIOSITY, {"steps": 1500, "model_updates": 5}),
    "styles": (TINY_STYLES, {"dataset": "data", "env": "fixtures:Tally-v0", "steps": 10}),
    "dt": (TINY_DT, {"dataset": "data", "env": "fixtures:Tally-v0", "steps": 200}),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def load(name, **options):
        os.chdir(folder)
        if not (folder / "data").exists():
            played_dataset("data", "fixtures:Tally-v0", 60)
        if not (folder / name).exists():
            flags, more = RUNS[name]
            playfield.train(**keywords(flags) | more, inline=True, eval_episodes=0, out=name)
        return playfield.load(name, trust=True, **options)

    here = os.getcwd()
    yield load
    os.chdir(here)


def play(agent, env, seed):
    obs, _ = env.reset(seed=seed)
    agent.reset()
    score, reward, over = 0, 0, False
    while not over:
        obs, reward, terminated, truncated, _ = env.step(agent.act(obs, reward))
        score, over = score + reward, terminated or truncated
    return score


def some_observations(agent, count):
    with agent.make_env() as env:
        rng, seen = np.random.default_rng(0), [env.reset(seed=0)[0]]
        while len(seen) < count:
            obs, _, terminated, truncated, _ = env.step(int(rng.integers(env.action_space.n)))
            seen.append(env.reset()[0] if terminated or truncated else obs)
    return tree_map(lambda *each: np.stack(each), *seen)


def as_floats(obs):
    return tree_map(lambda array: torch.tensor(array, dtype=torch.float32), obs)


def test_an_agent_gets_its_score_in_a_plain_loop_and_in_a_vector_env(load):
    agent = load("cue")
    with agent.make_env() as env:
        assert [play(agent, env, seed) for seed in range(10)] == [1] * 10
    envs = gym.vector.SyncVectorEnv([agent.make_env] * 4)
    obs, total = envs.reset(seed=0)[0], 0
    for _ in range(3):
        obs, reward, *_ = envs.step(agent.act(obs))
        total += reward
    assert total.tolist() == [1] * 4


@pytest.mark.parametrize("name", ["cue", "scattered", "hexagon", "pong"])
def test_the_module_gives_the_q_values_that_the_agent_acts_by(load, name):
    agent = load(name)
    obs = some_observations(agent, 12)
    q_values = agent.outputs(obs)["q_values"]
    assert np.allclose(agent.module(as_floats(obs)).detach(), q_values, rtol=1e-3, atol=1e-5)
    assert agent.act(obs).tolist() == q_values.argmax(1).tolist()
    one = tree_map(lambda array: array[3], obs)
    assert agent.act(one) == q_values[3].argmax() and isinstance(agent.act(one), int)


@pytest.mark.parametrize("name", ["cue", "scattered", "pong", "a2c", "styles", "curiosity"])
def test_the_module_traces_at_any_batch_size_and_gives_input_gradients(load, name):
    agent = load(name)
    obs = as_floats(some_observations(agent, 20))
    rows = lambda chosen: tree_map(lambda each: each[chosen], obs)  # noqa: E731
    traced = torch.jit.trace(agent.module, (rows(slice(9)),))
    for chosen in (slice(11, 12), slice(10, 13), slice(20)):
        for a, b in zip(
            *(tree_leaves(m(rows(chosen))) for m in (traced, agent.module)), strict=True
        ):
            assert a.shape == b.shape and torch.allclose(a, b, atol=1e-5)

    module = copy.deepcopy(agent.module).double()
    torch.manual_seed(0)
    x = tree_map(lambda each: each[:2].double().requires_grad_(), obs)
    step = tree_map(lambda each: torch.randn_like(each) * (each.detach().max() + 1) / 256, x)
    total = lambda inputs: tree_leaves(module(inputs))[0][..., 0].sum()  # noqa: E731
    gradients = torch.autograd.grad(total(x), tree_leaves(x))
    slope = sum((g * d).sum() for g, d in zip(gradients, tree_leaves(step), strict=True))
    ahead, behind = (total(tree_map(lambda a, d, e=e: a + e * d, x, step)) for e in (1e-3, -1e-3))
    assert slope != 0 and (ahead - behind).item() / 2e-3 == pytest.approx(
        slope.item(), rel=0.3, abs=2e-4
    )


def test_hooks_see_every_convolution(load):
    module, seen = load("pong").module, []
    convs = [each for each in module.modules() if isinstance(each, torch.nn.Conv2d)]
    for conv in convs:
        conv.register_forward_hook(lambda layer, _, output: seen.append((layer, output)))
    module(torch.rand(2, 4, 84, 84) * 255)
    assert [layer for layer, _ in seen] == convs and all(out.min() < 0 for _, out in seen)


def test_a2cs_value_is_in_the_units_of_its_rewards(load):
    agent = load("tally")
    outputs = agent.outputs(agent.make_env().reset(seed=0)[0])
    assert outputs["probabilities"].sum() == pytest.approx(1) and outputs["value"] > 500


def test_an_agent_with_a_target_return_follows_its_rewards(load):
    scores = []
    for target in (3, 9):
        agent = load("dt", target_return=target, temperature=0)
        scores.append(play(agent, agent.make_env(), 0))
    assert scores[0] + 3 < scores[1]
    obs = some_observations(agent, 2)
    agent.reset()
    agent.act(obs)
    with pytest.raises(playfield.InputError, match="last reward"):
        agent.act(obs)
    agent.reset([False, True])
    for _ in range(2):  # asking for the outputs is no step
        assert agent.outputs(obs, reward=[1, 1])["return_to_go"].tolist() == [8, 9]
    with pytest.raises(playfield.InputError, match="remembers 2 env"):
        agent.act(obs[0], 0)
    steps = torch.arange(2)[None]
    assert agent.module(as_floats(obs)[None], steps + 5.0, steps, steps).shape[:2] == (1, 2)


def test_an_observation_of_another_env_is_refused(load):
    agent = load("pong")
    with pytest.raises(playfield.InputError, match=r"\(4, 84, 84\)"):
        agent.act(np.zeros((210, 160, 3), np.uint8))
    with pytest.raises(playfield.InputError, match=r"\(4, 84, 84\)"):
        agent.module(torch.zeros(4, 84, 84))
