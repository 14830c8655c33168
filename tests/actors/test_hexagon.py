import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from playfield.actors.config import EnvConfig
from playfield.actors.envs import hexagon
from playfield.actors.envs.hexagon import PLAYER, SLOTS, SLOTS_PER_LANE, THICKNESS, Hexagon
from playfield.actors.envs.make import make_envs


@pytest.mark.filterwarnings("error")
def test_gymnasiums_checker_accepts_it():
    check_env(gym.make("hexagon").unwrapped)


def test_the_reward_is_minus_one_at_death_and_the_score_is_seconds_survived():
    envs = make_envs(EnvConfig(env="hexagon"), [0])
    assert [(view.shape, view.binary) for view in envs.spec.obs.views] == [((1, 60, 60), True)] * 2
    assert envs.spec.obs.frame_bytes == 904
    steps = [envs.step(np.zeros(1, int))]
    while not steps[-1].terminated[0]:
        steps.append(envs.step(np.zeros(1, int)))
    assert [step.reward[0] for step in steps[1:]] == [0] * (len(steps) - 2) + [-1]
    assert steps[-1].score[0] == (len(steps) - 1) / 15 >= 1


def way_out(game):
    """The action towards the nearest opening in the next wall."""
    wall = next(ring for ring in game.walls[PLAYER:] if ring.any())
    offsets = sorted(range(-SLOTS // 2, SLOTS // 2), key=abs)
    offset = next(n for n in offsets if not wall[(game.slot + n) % SLOTS // SLOTS_PER_LANE])
    return hexagon.MOVES.index(np.sign(offset))


@pytest.mark.parametrize("seed", range(5))
def test_a_perfect_player_lasts_the_first_100_seconds_and_not_for_ever(seed):
    game, dead = Hexagon(), False
    game.reset(seed=seed)
    while not dead:
        _, _, dead, _, info = game.step(way_out(game))
        assert info["seconds"] < 600
    assert info["seconds"] > 100


def test_both_views_show_the_player_and_the_wall_that_comes_at_it():
    game = Hexagon()
    for seed in range(30):
        game.reset(seed=seed)
        game.walls[:] = False
        moved, walled = copy.deepcopy(game), copy.deepcopy(game)
        moved.slot = (game.slot + SLOTS // 2) % SLOTS
        walled.walls[PLAYER + 3 : PLAYER + 3 + THICKNESS, game.slot // SLOTS_PER_LANE] = True
        plain, opposite, threatened = (each._draw() for each in (game, moved, walled))
        for name in plain:
            player, wall = (
                (np.argwhere(more > less).mean(0) - 29.5) @ [1j, 1]
                for more, less in ((plain[name], opposite[name]), (threatened[name], plain[name]))
            )
            assert abs(np.angle(player / wall)) < np.pi / 6 and abs(player) < abs(wall)
