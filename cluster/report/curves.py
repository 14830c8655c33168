"""A run's scores become learning curves here, and the curves of several runs are lined up."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from playfield.cluster.run.folder import RunFolder

MAX_BINS = 50  # in a training curve
_EPISODE = pa.schema([(name, pa.float64()) for name in ("env_steps", "seconds", "score")])
_LEAST_SHARED = 3  # fewer positions in common are only the start and the end


class Curve(NamedTuple):
    """A curve has scores at increasing positions."""

    x: np.ndarray
    score: np.ndarray


class History(NamedTuple):
    """A history has a run's scores, with the step and the training time of each."""

    steps: np.ndarray
    seconds: np.ndarray
    score: np.ndarray


def evaluation_history(rows: Iterable[Mapping[str, Any]], unit: str, budget: int | None) -> History:
    """Return the evaluations among the lines of metrics, by `env_steps` or `updates`."""
    # After a resume a position may repeat, and the later line holds.
    latest = {row[f"eval_{unit}"]: row for row in rows if "eval_score" in row}
    # Each seed passes the budget by a few steps of its own, and would end at a point of its own.
    points = {min(steps, budget or steps): latest[steps] for steps in sorted(latest)}
    return _history(
        (steps, row.get("eval_seconds", row["seconds"]), row["eval_score"])
        for steps, row in points.items()
    )


def training_episodes(run: RunFolder) -> History:
    """Return the run's training episodes. An earlier release logged only means of recent ones."""
    logged = _logged_episodes(run)
    first = logged.steps[0] if logged.steps.size else math.inf
    rows = takewhile(lambda row: row["env_steps"] < first, run.metrics())
    means = _history((r["env_steps"], r["seconds"], r["score"]) for r in rows if "score" in r)
    return History(*np.concatenate([means, logged], axis=1))


def _logged_episodes(run: RunFolder) -> History:
    # Arrow is many times faster, but cannot skip a line that a kill cut off, or name a broken one.
    with suppress(FileNotFoundError, pa.ArrowInvalid), run.scores_file.open("rb") as file:
        options = pa.json.ParseOptions(explicit_schema=_EPISODE, unexpected_field_behavior="ignore")
        table = pa.json.read_json(file, parse_options=options)
        episodes = History(*(column.to_numpy() for column in table.columns))
        if np.isfinite(episodes).all():
            return episodes
    return _history((row["env_steps"], row["seconds"], row["score"]) for row in run.scores())


def binned(episodes: History, end: int) -> History:
    """Return the mean score in each bin of steps up to `end`, placed at the end of its bin.

    The width of a bin is a round number that depends only on `end`, so seeds share their bins.
    """
    steps, seconds, score = episodes
    if not steps.size:
        return episodes
    width = _round_up(max(end / MAX_BINS, 1))
    edges, bins = np.unique(np.minimum(np.ceil(steps / width) * width, end), return_inverse=True)
    means = np.bincount(bins, score) / np.bincount(bins)
    return History(edges, np.interp(edges, steps, seconds), means)


def _history(points: Iterable[tuple[float, float, float]]) -> History:
    table = np.fromiter(points, np.dtype((float, 3)))
    return History(*table[np.isfinite(table).all(1)].T)


def _round_up(number: float) -> int:
    power: int = 10 ** math.floor(math.log10(number))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= number)


def line_up(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Return common positions (points,) and the scores there (points, curves).

    The positions are those that most curves have, as far as all of them reach. Curves that were
    measured by the clock have none in common, and are interpolated at even distances.
    """
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    if start > end:  # each has only a final evaluation, say
        last = np.array([(curve.x[-1], curve.score[-1]) for curve in curves])
        return last[:, 0].mean(keepdims=True), last[None, :, 1]
    positions, counts = np.unique(np.concatenate([each.x for each in curves]), return_counts=True)
    shared = positions[(2 * counts > len(curves)) & (start <= positions) & (positions <= end)]
    if len(shared) < _LEAST_SHARED:
        shared = np.linspace(start, end, max(len(curve.x) for curve in curves))
    grid = np.union1d(shared, [start, end])
    return grid, np.stack([np.interp(grid, *curve) for curve in curves], 1)
