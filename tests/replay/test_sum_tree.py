import math

import numpy as np
import pytest

from playfield.replay.prioritized.sum_tree import SumTree


@pytest.mark.parametrize("size", [1, 2, 16, 17, 257, 5000])
def test_finds_what_a_cumulative_sum_finds(size):
    rng = np.random.default_rng(size)
    weights = rng.integers(0, 4, size).astype(float)
    weights[rng.integers(size)] = 1
    tree = SumTree(size)
    tree.set(np.arange(size), weights)
    fractions = rng.random(1000)
    expected = np.searchsorted(weights.cumsum(), fractions * weights.sum(), side="right")
    assert np.array_equal(tree.find(fractions), expected)


def test_agrees_with_rllibs_tree():
    from ray.rllib.execution.segment_tree import SumSegmentTree

    rng = np.random.default_rng(0)
    ours, theirs = SumTree(256), SumSegmentTree(256)
    leaves, weights = rng.integers(256, size=600), rng.random(600)
    ours.set(leaves, weights)
    for leaf, weight in zip(leaves, weights, strict=True):
        theirs[leaf] = weight
    fractions = rng.random(500)
    assert ours.find(fractions).tolist() == [
        theirs.find_prefixsum_idx(fraction * theirs.sum()) for fraction in fractions
    ]


def test_a_million_updates_with_duplicates_leave_no_drift_and_no_empty_draw():
    rng = np.random.default_rng(0)
    tree, model = SumTree(3000), {}
    for _ in range(250):
        leaves = rng.integers(3000, size=4000)
        weights = 10 ** rng.uniform(-8, 4, 4000) * (rng.random(4000) < 0.5)
        tree.set(leaves, weights)
        model.update(zip(leaves.tolist(), weights.tolist(), strict=True))
        assert (tree.get(tree.find(np.array([0, *rng.random(50), 1 - 1e-16, 1]))) > 0).all()
    assert tree.get(np.arange(3000)).tolist() == [model[leaf] for leaf in range(3000)]
    assert tree.total == pytest.approx(math.fsum(model.values()), rel=1e-14)
    tree.set(np.arange(1, 3000), 0.0)
    tree.set(np.array([0]), 1e-8)
    assert tree.total == 1e-8


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_refuses_a_bad_weight_and_changes_nothing(bad):
    tree = SumTree(4)
    with pytest.raises(ValueError, match="finite"):
        tree.set(np.array([0, 1]), np.array([1.0, bad]))
    assert tree.total == 0
