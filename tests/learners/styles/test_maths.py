import math
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import EnvSpec
from playfield.actors.envs.make import probe
from playfield.actors.interfaces import ActorContext
from playfield.learners.core import factories
from playfield.learners.core.config.build import build_config
from playfield.learners.core.device import LearnerContext, set_up
from playfield.learners.styles import held_out, loss
from playfield.learners.styles.advantage import TeacherAdvantages, convert
from playfield.learners.styles.augment import Augmenter
from playfield.learners.styles.config import mirrored_actions
from playfield.learners.styles.network import StyleNetwork
from playfield.learners.styles.teacher import Teacher
from playfield.replay.datasets.dataset import DatasetFolder, Selection
from playfield.replay.datasets.tables.groups import GroupTable
from playfield.replay.table import ReaderContext

from helpers import act, one_view, played_dataset

SPEC = EnvSpec(one_view((1, 36, 36), 2), 3, False, {}, ("NOOP", "LEFTFIRE", "RIGHTFIRE"))
CPU = LearnerContext(SPEC, 0, precision=set_up("cpu", "fp32", 1))


def settings(**changes):
    return build_config({"algo": "styles", "hidden_units": 8, "return_unit": 1} | changes)


def draw(depth=2, groups=4, steps=5):
    torch.manual_seed(0)
    size = groups, steps
    obs, later = torch.randint(256, (2, *size, depth, 1296), dtype=torch.uint8)
    return {
        "obs": obs,
        "next_obs": later,
        "action": torch.randint(3, size),
        "rewards": 3 * torch.rand(*size, 2),
        "reach": torch.full(size, 2),
        "not_terminated": torch.rand(size) < 0.7,
        "mask": torch.arange(steps) < torch.randint(2, steps + 1, (groups, 1)),
    }


def test_the_batched_heads_equal_the_formula_head_by_head():
    network, obs = StyleNetwork(settings(layer_norm=False, rank=2), SPEC), draw()["obs"][0]
    log_probs, values = network(obs)
    phi = network.encoder(obs)
    for k in range(3):
        first, second = (
            (each.shared.weight + (each.down[k].T @ each.up[k]).T, each.shared.bias)
            for each in (network.hidden, network.out)
        )
        outputs = F.linear(F.linear(phi, *first).relu(), *second)
        torch.testing.assert_close(log_probs[:, k], outputs[:, :3].log_softmax(1))
        torch.testing.assert_close(values[:, k], outputs[:, 3])


@pytest.mark.parametrize(("posterior", "join"), [("product", math.prod), ("sum", sum)])
def test_the_losses_equal_their_formulas(posterior, join):
    mask, advantage = draw()["mask"], torch.randn(4, 5)
    log_p = torch.rand(4, 5, 3).log().requires_grad_()
    log_z = loss.evidence(log_p, mask, posterior).log_softmax(1)
    first = loss.mixture_loss(log_p, log_z)
    second = loss.weighted_loss(log_p, log_z.exp(), loss.step_weights(advantage, mask))
    assert not log_z.requires_grad
    for g in range(4):
        p, size = log_p[g, mask[g]].detach().exp().numpy(), int(mask[g].sum())
        z = np.array([join(p[:, k]) for k in range(3)])
        z, w = z / z.sum(), advantage[g, :size].exp().numpy()
        assert first[g, :size].tolist() == pytest.approx(-np.log(p @ z), rel=1e-4)
        assert second[g].sum().item() / size == pytest.approx(-w @ np.log(p) @ z / w.sum(), 1e-4)


def test_a_very_unlikely_action_keeps_its_gradient():
    logits = torch.tensor([[[[200.0, 0], [300, 0]]]], requires_grad=True)
    log_p = loss.taken(logits.log_softmax(3), torch.ones(1, 1, dtype=torch.long))
    loss.mixture_loss(log_p, torch.full((1, 2), 0.5).log()).backward()
    assert logits.grad[0, 0, 0].tolist() == [1, -1]


def test_pairwise_kl():
    log_probs = torch.randn(3, 4).log_softmax(1)
    pairs = [(i.exp() * (i - j)).sum() for i, j in permutations(log_probs, 2)]
    torch.testing.assert_close(loss.pairwise_kl(log_probs), torch.stack(pairs).mean())


def test_a_held_out_style_never_comes_from_the_actions_that_it_scores():
    """Head k always takes action k. One episode keeps to one, and the other changes half way."""
    log_probs = torch.tensor([[0.99, 0.01], [0.01, 0.99]]).log().expand(1, 20, 2, 2)
    late = (torch.arange(20) >= 10)[None]
    batch = {"episode": torch.tensor([7]), "late": late, "mask": torch.ones_like(late)}
    steady, fickle = (
        held_out.figures([(batch | {"action": action.long()}, [log_probs])])
        for action in (batch["mask"], late)
    )
    assert (steady["accuracy"], steady["loss"]) == pytest.approx((1, -math.log(0.99)), abs=1e-4)
    assert (fickle["accuracy"], fickle["loss"]) == pytest.approx((0, -math.log(0.01)), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"action_delay_steps": 2}, {"merge_frames": True}])
def test_play_sees_what_training_does(options):
    config, batch = (
        settings(temperature=0, style=1, precision="fp32", **options),  # bf16 would turn near ties
        draw(2 + options.get("action_delay_steps", 0), 1, 60),
    )
    learner = factories.make_learner(config, CPU)
    learner.network.first.encoder.calibrate(
        learner.network.first.see(batch["obs"][0, :, :2]), CPU.parallel
    )
    (policy := factories.make_runner(config, SPEC, ActorContext(0, 1))).load(learner.weights())
    actions, _ = act(policy, batch["obs"][0, :, :2].numpy())
    by_action = [
        learner._likelihoods(learner.network.first, batch | {"action": torch.full((1, 60), a)})[0]
        for a in range(3)
    ]
    assert actions.tolist() == torch.stack(by_action)[:, 0, :, 1].argmax(0).tolist()
    flipped, _ = act(policy, batch["obs"][0, :, :2].flip(1).numpy())
    assert (flipped == actions).all() == config.merge_frames


def test_the_second_stage_starts_from_the_first_and_leaves_it_frozen(no_read_back):
    config = settings(steps=4, shift_pixels=2, mirror=True, shadow=0.3, rotation_degrees=3)
    learner, batch, weights = factories.make_learner(config, CPU), draw(), []
    for _ in range(4):
        with no_read_back:
            learner.learn(batch, 0)
        weights.append(learner.weights())
    assert [int(each["stage"]) for each in weights] == [1, 1, 2, 2]
    for name in (name for name in weights[0] if name.startswith("first.")):
        np.testing.assert_equal(weights[3][name], weights[1][name])
        moved = weights[3][name.replace("first", "second")] - weights[1][name]
        assert np.abs(moved).max() < 3e-3 and (
            moved.any() or name.endswith(("mean", "gain", "offset"))
        )


@pytest.mark.parametrize(("least_share", "lives"), [(0, False), (0.25, True)])
def test_a_head_that_wins_no_group_is_handed_some(least_share, lives):
    learner = factories.make_learner(settings(least_share=least_share), CPU)
    mask, shares = torch.ones(6, 16, dtype=torch.bool), []
    torch.manual_seed(0)
    for _ in range(600):
        log_p = torch.randn(6, 16, 3) - torch.tensor([1, 1, 4])
        shares.append(learner._assign(log_p, mask).exp().mean(0)[2].item())
    assert np.mean(shares[200:]) == pytest.approx(0.25 / 3 * lives, abs=0.01)


def augment(**changes):
    obs = torch.zeros(200, 2, 36, 36, dtype=torch.uint8)
    obs[:, :, 10, 8] = 200
    augmenter = Augmenter(settings(**changes), SPEC, torch.Generator().manual_seed(0))
    images, actions = augmenter(obs.flatten(2), torch.ones(200, dtype=torch.long))
    assert images[:, 0].equal(images[:, 1])
    light, place = images[:, 0].max(1)
    return light, place // 36, place % 36, actions


def test_augmentation():
    light, row, column, actions = augment(mirror=True)
    seen = set(zip(*(each.tolist() for each in (light, row, column, actions)), strict=True))
    assert seen == {(200, 10, 8, 1), (200, 10, 27, 2)}
    light, row, column, _ = augment(shift_pixels=2)
    assert (light == 200).all() and len(set((36 * row + column).tolist())) == 25
    light, *_ = augment(brightness=0.2)
    assert 160 <= light.min() < 165 and 235 < light.max() <= 240
    light, *_ = augment(shadow=0.5)
    assert 100 <= light.min() < 110 and 60 < (light == 200).sum() < 140
    _, row, column, _ = augment(rotation_degrees=20)
    assert row.max() - row.min() >= 5
    assert ((row - 17.5).hypot(column - 17.5) - math.hypot(7.5, 9.5)).abs().max() < 0.8


def test_mirrored_actions_of_real_games():
    def mirrored(env, **changes):
        return mirrored_actions(probe(EnvConfig(env=env, **changes))[0])

    assert mirrored("PongNoFrameskip-v4") == [0, 1, 3, 2, 5, 4]
    assert mirrored("doom/basic", doom_buttons=2) == [0, 2, 1, 3, 5, 4]


@dataclass(frozen=True)
class ScriptedTeacher(Teacher):
    values: object

    def value_function(self, context):
        return self.values


def teacher(values, stack=1, names=("NOOP", "FIRE", "LEFT"), **changes):
    spec = EnvSpec(one_view((1, 36, 36), stack), 3, True, {}, names)
    return ScriptedTeacher(build_config({"algo": "a2c"} | changes), spec, 0.5, {}, {}, values)


def test_a_teachers_advantages_have_its_baseline_rewards_and_actions():
    batch = draw()
    first_pixel, later_pixel = (batch[name][:, :, -1, 0].float() for name in ("obs", "next_obs"))
    by_q = teacher(
        lambda obs: obs[:, 0, :1] * torch.tensor([1.0, 3, 2]), names=("NOOP", "X", "LEFT")
    )
    assert by_q.actions_for(SPEC) == [0, 2, 0]
    expected = first_pixel * torch.tensor([-2, -1, -2])[batch["action"]]
    torch.testing.assert_close(TeacherAdvantages(by_q, CPU).advantages(batch), expected)

    by_v = teacher(lambda obs: obs[:, 0, 0].float(), reward_scale=0.5)
    now, then = (batch["rewards"] / 2).clamp(max=1).unbind(2)
    expected = now + then / 2 + later_pixel * batch["not_terminated"] / 4 - first_pixel
    torch.testing.assert_close(TeacherAdvantages(by_v, CPU).advantages(batch), expected)


@pytest.mark.parametrize("marked", [True, False])
def test_losing_a_life_is_no_gain_under_a_teacher_that_values_one_life(tmp_path, marked):
    path = played_dataset(tmp_path / "played", "BreakoutNoFrameskip-v4", 1, frame_size=36)
    dataset = DatasetFolder(path)
    (episode,) = dataset.episodes(dataset.index())
    assert len(episode.lives_lost) == 5
    # Each frame's first pixel is the value of the life so far, which each new life resets.
    frames = np.concatenate(list(episode.frames()))
    starts = np.array([0, *(step + 1 for step in episode.lives_lost)])
    steps = np.arange(len(frames))
    frames[:, 0] = (250 - steps + starts[starts.searchsorted(steps, "right") - 1]).clip(0)
    changes = {"frames": lambda: [frames], "rewards": 0 * episode.rewards}
    changes["lives_lost"] = episode.lives_lost if marked else None
    DatasetFolder.create(tmp_path / "data", dataset.header).add([replace(episode, **changes)])

    table = GroupTable(Selection(), len(episode.actions), 1, 2, 3)
    (groups,) = table.reader(ReaderContext(SPEC.obs, 0, dataset=tmp_path / "data")).take(1)
    batch = {name: torch.from_numpy(each) for name, each in groups.decode(SPEC.obs).items()}
    by_v = teacher(lambda obs: obs[:, 0, 0].float())
    by_v = replace(by_v, gamma=1.0, spec=replace(by_v.spec, protocol={"sticky_actions": 0}))
    advantages = TeacherAdvantages(by_v, CPU).advantages(batch)
    assert advantages.max() <= 0 and advantages.median() == -3
    assert batch["life_lost"].any(2).sum() == 3 * 5 * marked


def test_a_teacher_gets_its_own_preprocessing_and_actions():
    from playfield.actors.envs.make import make_envs

    envs = [
        make_envs(EnvConfig(env="SpaceInvadersNoFrameskip-v4", **each), [0])
        for each in (
            {"grayscale": False, "all_actions": True, "frame_size": 96},
            {"frame_stack": 2},
        )
    ]
    ours, theirs = (np.stack([e.step(np.zeros(1, int)).frame for _ in range(4)], 1) for e in envs)
    converted = convert(torch.from_numpy(ours), envs[0].spec.obs, envs[1].spec.obs).numpy()
    assert np.abs(converted.astype(int) - theirs[:, 2:]).mean() < 2 < theirs.std() / 10
    actions = Teacher(None, envs[1].spec, None, {}, {}).actions_for(envs[0].spec)
    assert actions == [0, 1, 0, 2, 3, 0, 2, 3, 2, 3, 1, 4, 5, 1, 4, 5, 4, 5]
