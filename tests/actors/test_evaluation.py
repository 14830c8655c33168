import math

import imageio_ffmpeg
import numpy as np
import pytest

from actors import evaluation, seeds
from actors.config import EnvConfig
from actors.evaluation import Evaluator
from fixtures import Counting
from helpers import Watcher


class Idle(Watcher):
    def act(self, sight, memory):
        return np.zeros(len(sight.obs), np.int64), {}, memory


def evaluate(env, episodes, film=False, **settings):
    evaluator = Evaluator(EnvConfig(env=env, **settings), Idle, 1)
    evaluator.start({}, episodes, 5, film)
    return evaluator.advance(math.inf)


@pytest.mark.parametrize("at_once", [1, 3, 32])
def test_episodes_are_assigned_beforehand(monkeypatch, at_once):
    monkeypatch.setattr(evaluation, "GAMES_AT_ONCE", at_once)
    Counting.LOG.clear()
    result = evaluate("Counting-v0", 20)
    games = [Counting.LOG[seeds.derive(5, "evaluation game", number), 0] for number in range(20)]
    assert len(Counting.LOG) == 20  # no env with short episodes played a second
    assert result.lengths == [len(game) for game in games]
    assert result.scores == [sum(reward for _, reward, _ in game) for game in games]
    assert {1, 12} <= set(result.lengths)


def test_a_lost_game_is_played_again():
    result = evaluate("FlakyAtOnce-v0", 2)
    assert (result.scores, result.lengths) == ([15, 15], [4, 4])


def test_a_policy_that_never_serves_ends_at_the_cap_and_says_so():
    result = evaluate("BreakoutNoFrameskip-v4", 2, max_episode_steps=300)
    assert (result.scores, result.capped) == ([0, 0], 2)
    assert "2 ended at the cap of 300 steps" in str(result)


def test_advance_returns_before_a_long_game_is_over():
    evaluator = Evaluator(EnvConfig(env="BreakoutNoFrameskip-v4"), Idle, 1)
    evaluator.start({}, 1, 0, False)
    assert evaluator.advance(0) is None
    evaluator.close()


@pytest.mark.parametrize(
    ("env", "size"),
    [("PongNoFrameskip-v4", (320, 420)), ("CartPole-v1", (600, 400)), ("CueImage-v0", (420, 420))],
)
def test_the_video_holds_every_frame_of_the_first_game(tmp_path, env, size):
    result = evaluate(env, 2, film=True, max_episode_steps=30)
    (tmp_path / "game.mp4").write_bytes(result.video)
    header, *frames = imageio_ffmpeg.read_frames(tmp_path / "game.mp4")
    assert (header["size"], len(frames)) == (size, result.lengths[0] + 1)


def test_an_env_that_cannot_be_filmed_is_still_scored():
    result = evaluate("Terminates-v0", 1, film=True)
    assert (result.scores, result.video) == ([15], None)
    assert "render" in result.video_problem
