import math
import os

import imageio_ffmpeg
import numpy as np
import pytest

from playfield.actors import evaluation, seeds
from playfield.actors.config import EnvConfig
from playfield.actors.evaluation import Evaluator
from playfield.actors.interfaces import PolicyOutput
from playfield.actors.video.film import as_picture

from fixtures import Counting
from helpers import Watcher


class Idle(Watcher):
    def act(self, timestep, state, progress=1):
        return PolicyOutput(np.zeros(len(timestep.obs), np.int64), {}, state)


def evaluate(env, episodes, film=False, **settings):
    evaluator = Evaluator(EnvConfig(env=env, **settings), Idle, 1)
    evaluator.start({}, episodes, 5, film)
    return evaluator.advance(math.inf)


@pytest.mark.parametrize("at_once", [1, 3, 32])
def test_episodes_are_assigned_beforehand(monkeypatch, at_once):
    monkeypatch.setattr(evaluation, "EPISODES_AT_ONCE", at_once)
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


def test_filming_changes_no_score_and_shows_what_was_drawn(tmp_path):
    environment = dict(os.environ)
    plain, filmed = (evaluate("awkward:Painted-v0", 6, film) for film in (False, True))
    assert filmed.scores == plain.scores and dict(os.environ) == environment
    (tmp_path / "game.mp4").write_bytes(filmed.video)
    _, *frames = imageio_ffmpeg.read_frames(tmp_path / "game.mp4")
    for frame in frames:
        assert np.percentile(bytearray(frame), [25, 75]) == pytest.approx([40, 220], abs=4)


def test_the_video_repeats_the_moves_of_the_game_that_was_scored():
    Counting.LOG.clear()
    evaluator = Evaluator(EnvConfig(env="Counting-v0"), Watcher, 1)
    evaluator.start({}, 4, 0, True)
    first = seeds.derive(0, "evaluation game", 0), 0
    assert evaluator.advance(0) is None
    scored = Counting.LOG[first]
    assert evaluator.advance(math.inf).video
    assert Counting.LOG[first] is not scored and Counting.LOG[first] == scored and len(scored) > 2


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image / 255,
        lambda image: image.astype(float),
        lambda image: image.astype(np.uint16) * 257,
        lambda image: image[..., 0],
        lambda image: image.transpose(2, 0, 1),
        lambda image: np.dstack([image, image[..., :1]]),
        lambda image: [0 * image, image],
    ],
)
def test_any_rendering_becomes_the_same_picture(convert):
    image = np.dstack([np.linspace(0, 255, 60).astype(np.uint8).reshape(6, 10)] * 3)
    np.testing.assert_array_equal(as_picture(convert(image)), image, strict=True)


def test_an_env_that_truncates_by_itself_has_not_reached_the_cap():
    result = evaluate("awkward:Stops-v0", 2)
    assert result.capped == 0 and "cap" not in str(result)


@pytest.mark.parametrize(
    ("env", "settings", "distinct"),
    [
        ("Terminates-v0", {}, 1),
        ("awkward:Quiz-v0", {}, 6),
        ("PongNoFrameskip-v4", {"max_noops": 3}, 1),  # which only shift the game
    ],
)
def test_games_that_repeat_each_other_are_counted_once(env, settings, distinct):
    result = evaluate(env, 6, **settings)
    assert result.as_json()["distinct"] == distinct and f"{distinct} of them distinct" in str(
        result
    )


def test_a_tiny_score_is_not_shown_as_zero():
    assert "e-07 over" in str(evaluate("awkward:Tiny-v0", 2))
