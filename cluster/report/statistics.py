"""These are the statistics of Agarwal et al. (2021), with stratified bootstrap intervals.

Each takes `strata`: an array (..., runs) for each env. Envs may have different numbers of runs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2_000
_VALUES_AT_ONCE = 200_000  # in one batch of resamples, to bound memory

Strata = Sequence[np.ndarray]
Statistic = Callable[[Strata], np.ndarray]


class Estimate(NamedTuple):
    """An estimate is the value of a statistic, with its confidence interval."""

    value: np.ndarray
    interval: np.ndarray | None = None  # (2, ...), of 95%; None where no env has two runs


def interquartile_mean(strata: Strata) -> np.ndarray:
    """Return the mean of all runs, less the lowest and the highest quarter, rounded down."""
    ordered = np.sort(np.concatenate(strata, -1))
    count = ordered.shape[-1]
    return np.asarray(ordered[..., count // 4 : count - count // 4].mean(-1))


def env_means(strata: Strata) -> np.ndarray:
    """Return the mean of each env's runs, as (..., envs)."""
    return np.stack([runs.mean(-1) for runs in strata], -1)


def mean(strata: Strata) -> np.ndarray:
    """Return the mean of the envs' means."""
    return np.asarray(env_means(strata).mean(-1))


def median(strata: Strata) -> np.ndarray:
    """Return the median of the envs' means."""
    return np.asarray(np.median(env_means(strata), -1))


def optimality_gap(strata: Strata) -> np.ndarray:
    """Return how far a run falls short of a normalised score of 100, on average."""
    return mean([np.maximum(100 - runs, 0) for runs in strata])


def estimate(strata: Strata, statistic: Statistic = interquartile_mean) -> Estimate:
    """Return the statistic and its percentile interval. Runs are resampled within their env."""
    value = statistic(strata)
    if _has_single_runs(strata):
        return Estimate(value)
    rng = np.random.default_rng(0)
    # Drawn all at once, so that a curve's last point gets the same interval as the final score.
    draws = [rng.integers(runs.shape[-1], size=(RESAMPLES, runs.shape[-1])) for runs in strata]
    batch = max(1, _VALUES_AT_ONCE // sum(runs.size for runs in strata))
    resampled = []
    for start in range(0, RESAMPLES, batch):
        pairs = zip(strata, draws, strict=True)
        resampled.append(statistic([runs[..., drawn[start:][:batch]] for runs, drawn in pairs]))
    return Estimate(value, np.percentile(np.concatenate(resampled, -1), [2.5, 97.5], axis=-1))


def performance_profile(strata: Strata, thresholds: np.ndarray) -> Estimate:
    """Return the share of runs that score above each threshold. Each env has the same weight."""
    return estimate([runs > thresholds[:, None] for runs in strata], mean)


def probability_of_improvement(strata_x: Strata, strata_y: Strata) -> Estimate:
    """Return the chance that a run of X beats a run of Y on a random env. A tie counts as half."""
    envs = len(strata_x)

    def statistic(both: Strata) -> np.ndarray:
        return np.asarray(np.mean(list(map(_share_of_wins, both[:envs], both[envs:])), 0))

    both = [*strata_x, *strata_y]
    if _has_single_runs(strata_x) or _has_single_runs(strata_y):
        return Estimate(statistic(both))
    return estimate(both, statistic)


def _share_of_wins(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The runs of Y go one at a time, since all pairs of all resamples may not fit in memory."""
    signs = [np.sign(x - y[..., [run]]).mean(-1) for run in range(y.shape[-1])]
    return np.asarray((1 + np.mean(signs, 0)) / 2)


def _has_single_runs(strata: Strata) -> bool:
    return all(runs.shape[-1] == 1 for runs in strata)
