"""Scores are interquartile means with bootstrap intervals, as in Agarwal et al. (2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2_000
_AT_ONCE = 100  # resamples, to bound memory


class Estimate(NamedTuple):
    """An estimate is an interquartile mean with its interval."""

    value: np.ndarray
    interval: np.ndarray | None  # (2, ...), of 95%; None where no stratum has two runs


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean of the last axis, less its lowest and highest quarters, rounded down."""
    count = values.shape[-1]
    return np.asarray(np.sort(values)[..., count // 4 : count - count // 4].mean(-1))


def estimate(strata: Sequence[np.ndarray]) -> Estimate:
    """Estimate over strata, each (..., runs) for one game. Runs are resampled within their game."""
    value = interquartile_mean(np.concatenate(strata, -1))
    if all(each.shape[-1] == 1 for each in strata):
        return Estimate(value, None)
    rng = np.random.default_rng(0)

    def resampled(runs: np.ndarray) -> np.ndarray:
        return runs[..., rng.integers(runs.shape[-1], size=(_AT_ONCE, runs.shape[-1]))]

    means = [
        interquartile_mean(np.concatenate([resampled(each) for each in strata], -1))
        for _ in range(RESAMPLES // _AT_ONCE)
    ]
    return Estimate(value, np.percentile(np.concatenate(means, -1), [2.5, 97.5], axis=-1))
