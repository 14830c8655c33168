import pytest
import torch

from playfield.learners.core.data_parallel import DataParallel
from playfield.learners.rainbow.unit import UnitTracker


def settled(*batches, q=0.0):
    """The unit after these batches of rewards, each followed by a state of value `q`."""
    tracker, unit = UnitTracker(500, torch.device("cpu"), DataParallel()), torch.tensor(2.0**-100)
    for returns in map(torch.tensor, batches):
        unit = tracker.next_unit(unit, returns, torch.tensor(0.875), torch.tensor(q))
    return unit.item()


def test_values_raise_the_unit_as_far_as_the_rewards_could_justify():
    assert settled([1.0]) < settled([1.0], q=8.0) == settled([1.0], q=1e9)


@pytest.mark.parametrize("scale", [2.0**-60, 1, 2.0**60])
def test_the_unit_is_in_proportion_to_the_rewards(scale):
    assert settled([0, 3 * scale, 5 * scale]) == scale / 16


def test_a_rare_huge_reward_leaves_the_common_ones_several_units():
    assert settled([1.0] * 99 + [1e9]) == 1 / 16


def test_the_unit_follows_rewards_that_shrink_and_outlasts_a_time_without_any():
    large, small = [[1e6]] * 10, [[1.0]] * 2000
    assert settled(*large, *[[0.0]] * 2000) == settled(*large) > 1000
    assert settled(*large, *small) <= 2 * settled(*small)
