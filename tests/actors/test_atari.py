"""On the real emulator. These also confirm what the adapter assumes of ale-py."""

import numpy as np
import pytest

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import Step
from playfield.actors.envs.make import make_envs


def play(game, steps, seeds=(0,), film=False, action=None, **settings):
    envs = make_envs(EnvConfig(env=game, **settings), seeds, film=film)
    actions = np.random.default_rng(0).integers(envs.spec.num_actions, size=(steps, 1))
    actions = actions if action is None else np.full_like(actions, action)
    rows, screens = [], []
    for row in actions:
        rows.append(envs.step(row.repeat(len(seeds))))
        if film:
            screens.append(envs.render())
    played = Step(*map(np.stack, zip(*rows, strict=True)))
    return played._replace(frame=envs.spec.obs.unpack(played.frame)["screen"]), screens


def test_rewards_are_raw_and_a_lost_life_does_not_end_the_game():
    steps, _ = play("SpaceInvadersNoFrameskip-v4", 1500)
    end = np.flatnonzero(steps.terminated)[0]
    assert steps.reward[:end].max() >= 10
    assert steps.life_lost[:end].sum() >= 2
    assert np.flatnonzero(steps.first)[:2].tolist() == [0, end + 1]
    assert not steps.life_lost[end + 1] and steps.reward[end + 1] == 0
    assert not steps.truncated.any()


def test_the_step_cap_truncates_at_a_true_last_frame():
    options = {"max_noops": 0, "action": 2}
    capped, _ = play("PongNoFrameskip-v4", 43, max_episode_steps=40, **options)
    whole, _ = play("PongNoFrameskip-v4", 43, **options)
    assert np.flatnonzero(capped.truncated).tolist() == [40]
    assert np.flatnonzero(capped.first).tolist() == [0, 41]
    assert not capped.terminated.any()
    assert np.array_equal(capped.frame[:41], whole.frame[:41])
    assert not np.array_equal(capped.frame[40], capped.frame[39])


def test_capping_one_env_leaves_the_others_alone():
    config = EnvConfig(env="BreakoutNoFrameskip-v4", max_episode_steps=200)
    together, alone = make_envs(config, [1, 2]), [make_envs(config, [seed]) for seed in (1, 2)]
    actions = np.array([0, 1])  # the first never serves; the second soon loses every life
    ends = np.zeros((2, 2), int)
    for _ in range(420):
        step = together.step(actions)
        ends += [step.terminated, step.truncated]
        for i, envs in enumerate(alone):
            for both, one in zip(step, envs.step(actions[i : i + 1]), strict=True):
                assert np.array_equal(both[i], one[0])
    assert ends.tolist() == [[0, 3], [2, 0]]


@pytest.mark.parametrize(("game", "sticky"), [("PongNoFrameskip-v4", 0), ("ALE/Pong-v5", 0.25)])
def test_an_id_keeps_its_sticky_actions(game, sticky):
    assert make_envs(EnvConfig(env=game), [0]).spec.protocol["sticky_actions"] == sticky
    steps, _ = play(game, 60, seeds=(1, 2), max_noops=0)
    assert np.array_equal(steps.frame[:, 0], steps.frame[:, 1]) == (sticky == 0)


def test_each_env_has_the_seed_it_was_given():
    steps, _ = play("ALE/Pong-v5", 40, seeds=(7, 3, 7))
    assert np.array_equal(steps.frame[:, 0], steps.frame[:, 2])
    assert not np.array_equal(steps.frame[:, 0], steps.frame[:, 1])


@pytest.mark.parametrize("fire", [False, True])
def test_fire_is_pressed_only_on_request(fire):
    steps, _ = play("BreakoutNoFrameskip-v4", 80, action=0, fire_on_reset=fire)
    assert steps.life_lost.any() == fire


def test_colour_frames_are_channels_first():
    steps, _ = play("PongNoFrameskip-v4", 3, grayscale=False, frame_size=64)
    assert steps.frame.shape == (3, 1, 3, 64, 64)
    assert steps.frame[-1, 0, :, 30, 20].tolist() == [144, 72, 17]  # the brown of the court


def test_the_filmed_twin_plays_the_same_game():
    import cv2

    steps, screens = play("ALE/Breakout-v5", 150, film=True)
    for frame, screen in zip(steps.frame[:, 0, 0], screens, strict=True):
        gray = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)
        small = cv2.resize(gray, (84, 84), interpolation=cv2.INTER_AREA)
        assert np.abs(small.astype(int) - frame).max() < 25


@pytest.mark.parametrize(
    ("game", "settings"),
    [
        ("ALE/Breakout-v5", {"fire_on_reset": True}),  # whose episodes end within these steps
        ("ALE/BattleZone-v5", {"max_episode_steps": 70, "max_pool": False}),
        ("ALE/AirRaid-v5", {"all_actions": True, "frame_skip": 2}),  # 250 rows, in no bands
        ("PongNoFrameskip-v4", {"grayscale": False, "frame_size": 105, "frame_width": 64}),
    ],
)
def test_one_thread_gives_the_steps_of_ales_vector_env(game, settings):
    config = EnvConfig(env=game, **settings)
    serial, vector = (make_envs(config, [5, 6], threads) for threads in (1, 2))
    assert serial.spec == vector.spec
    actions = np.random.default_rng(0).integers(serial.spec.num_actions, size=(330, 2))
    for number, action in enumerate(actions):
        for envs in (serial, vector):
            if number == 290:
                envs.restart()
            if number == 310:
                envs.reseed([5, 6])
        for ours, theirs in zip(serial.step(action), vector.step(action), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
