import json
import math
import statistics as slow

import numpy as np
import pytest

from playfield.actors.envs.atari.vector import game_of
from playfield.cluster.report import statistics
from playfield.cluster.report.curves import (
    Curve,
    binned,
    evaluation_history,
    line_up,
    training_episodes,
)
from playfield.cluster.report.humans import ATARI5_WEIGHTS, SCORES, atari5, normalised
from playfield.cluster.report.statistics import estimate
from playfield.cluster.run.folder import RunFolder


def random_strata(rng, envs):
    """The scores are few and whole, so that there are ties."""
    return [rng.integers(-2, 8, rng.integers(1, 7)) * 25.0 for _ in range(envs)]


@pytest.mark.parametrize("seed", range(10))
def test_each_statistic_agrees_with_its_formula(seed):
    rng = np.random.default_rng(seed)
    envs = rng.integers(1, 6)
    xs, ys = random_strata(rng, envs), random_strata(rng, envs)
    runs, means = sorted(np.concatenate(xs)), [slow.fmean(x) for x in xs]
    cut = len(runs) // 4
    iqm = slow.fmean(runs[cut : len(runs) - cut])
    assert statistics.interquartile_mean(xs) == pytest.approx(iqm)
    assert statistics.median(xs) == pytest.approx(slow.median(means))
    assert statistics.mean(xs) == pytest.approx(slow.fmean(means))
    gap = 100 - slow.fmean(slow.fmean(min(score, 100) for score in x) for x in xs)
    assert statistics.optimality_gap(xs) == pytest.approx(gap)

    thresholds = np.arange(-75, 200, 12.5)
    profile = [slow.fmean(slow.fmean(s > tau for s in x) for x in xs) for tau in thresholds]
    assert statistics.performance_profile(xs, thresholds).value == pytest.approx(profile)

    chance = slow.fmean(
        slow.fmean(1 if a > b else 0.5 if a == b else 0 for a in x for b in y)
        for x, y in zip(xs, ys, strict=True)
    )
    assert statistics.probability_of_improvement(xs, ys).value == pytest.approx(chance)
    assert statistics.probability_of_improvement(ys, xs).value == pytest.approx(1 - chance)


def test_intervals_hold_the_true_value_about_as_often_as_they_claim():
    value, (low, high) = estimate([np.random.default_rng(0).normal(size=(400, 20))])
    assert (low <= value).all() and (value <= high).all()
    assert 0.9 < ((low < 0) & (high > 0)).mean() < 0.98


def test_runs_are_resampled_within_their_env():
    assert estimate([np.zeros(4), np.ones(4)]).interval.tolist() == [0.5, 0.5]
    assert estimate([np.zeros(1), np.ones(1)]) == (0.5, None)


def test_a_single_run_gives_no_interval_of_improvement():
    assert statistics.probability_of_improvement([np.ones(1)], [np.arange(4.0)]) == (0.375, None)


def test_the_human_scores_are_of_the_57_games_as_ale_names_them():
    ids = (f"ALE/{game.title().replace('_', '')}-v5" for game in SCORES)
    assert [game_of(each) for each in ids] == list(SCORES) and len(SCORES) == 57
    assert all(random < human for random, human in SCORES.values())


def test_atari5_is_a_weighted_mean_of_logarithms_in_which_a_negative_score_is_zero():
    scores = dict(zip(ATARI5_WEIGHTS, (20_900, -19.2, 2_766, 2_453, 6_981), strict=True))
    strata = [normalised(game, np.array([score - 1, score + 1])) for game, score in scores.items()]
    by_hand = [(0.3820, 53.23), (0.0679, 0), (0.3108, 8.23), (0.1241, 26.10), (0.0805, 51.29)]
    expected = math.prod((1 + percent) ** weight for weight, percent in by_hand) - 1
    assert atari5(strata) == pytest.approx(expected, abs=0.01)


def test_evaluations_are_put_in_order_and_the_later_line_holds():
    lines = [(50, 1), (0, 2), (50, 3), (107, 4), (100, 5), (70, math.nan)]
    rows = [{"seconds": 9, "eval_env_steps": steps, "eval_score": score} for steps, score in lines]
    steps, _, score = evaluation_history(rows, "env_steps", budget=100)
    assert (steps.tolist(), score.tolist()) == ([0, 50, 100], [2, 3, 4])


@pytest.mark.parametrize(
    ("seed", "tail"),
    [
        *enumerate(
            ["", "\r\n", '{"env_st', '{"env_steps": 4950, "seconds": 9, "score": NaN, "length": 1}']
        )
    ],
)
def test_a_training_curve_has_the_mean_of_the_episodes_in_each_bin(seed, tail, tmp_path):
    rng = np.random.default_rng(seed)
    ends = np.sort(rng.integers(1, 4_950, 200))  # the budget is 4,850, so bins have 100 steps
    rows = [{"env_steps": end, "seconds": end / 7, "score": rng.normal()} for end in ends.tolist()]
    run = RunFolder(tmp_path)
    run.scores_file.write_text(
        "".join(json.dumps(row | {"length": 1}) + "\n" for row in rows) + tail
    )
    bins = {}
    for row in rows:
        edge = min(100 * math.ceil(row["env_steps"] / 100), 4_850)
        bins.setdefault(edge, []).append(row["score"])
    steps, _, score = binned(training_episodes(run), 4_850)
    assert steps.tolist() == list(bins)
    assert score == pytest.approx([slow.fmean(scores) for scores in bins.values()])


def straight(*positions):
    return Curve(np.array(positions, float), 2 * np.array(positions, float))


@pytest.mark.parametrize(
    ("curves", "grid"),
    [
        ([(0, 10, 13, 20, 30), (0, 7, 10, 20, 30), (0, 10, 30)], [0, 10, 20, 30]),
        ([(0, 10, 20, 30), (0, 10, 20, 25)], [0, 10, 20, 25]),
        ([(1, 4, 11), (3, 5, 9)], [3, 6, 9]),
        ([(10,), (12,)], [11]),
    ],
)
def test_curves_line_up_where_most_were_measured_and_all_have_been(curves, grid):
    x, scores = line_up([straight(*each) for each in curves])
    assert x.tolist() == grid and scores.mean(1) == pytest.approx(2 * x)
