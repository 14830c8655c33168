"""Each env gets its learning curves and its final scores here."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from playfield.cluster.report.content import (
    Cell,
    Column,
    Line,
    LineFigure,
    Panel,
    Section,
    Style,
    Table,
    capitalised,
    count_column,
    percent_column,
    score_column,
)
from playfield.cluster.report.curves import Curve, line_up
from playfield.cluster.report.groups import Group, reach_of, variants_in
from playfield.cluster.report.humans import SCORES, normalised
from playfield.cluster.report.published import CAVEAT, FOOTNOTE, Published, nearest_point
from playfield.cluster.report.runs import Run
from playfield.cluster.report.statistics import Estimate, estimate

MAX_PANELS = 30  # in one figure, so that it fits on a page
_MINUTES = "minutes of training"
_OVER_SEEDS = "the interquartile mean of the seeds, with its 95% confidence interval"


def evaluation_curve(run: Run) -> Curve:
    """Return the run's evaluations along its axis."""
    return run.curve(run.evaluations)


def training_curve(run: Run) -> Curve:
    """Return the run's binned training episodes along its axis."""
    return run.curve(run.training)


def _time_curve(run: Run) -> Curve:
    return Curve(np.maximum.accumulate(run.evaluations.seconds) / 60, run.evaluations.score)


def _training_time_curve(run: Run) -> Curve:
    return Curve(run.training.seconds / 60, run.training.score)


def has_evaluation_curve(group: Group) -> bool:
    """Tell whether the group's progress is best shown by its evaluations."""
    return any(run.evaluations.score.size > 1 or not run.training.score.size for run in group.runs)


def env_sections(groups: Sequence[Group], published: Published) -> tuple[Section, Section]:
    """Return the section of the main results, and that of the further curves."""
    by_env: dict[str, list[Group]] = {}
    for each in groups:
        by_env.setdefault(each.env, []).append(each)

    def figures(
        name: str, title: str, caption: str, curve_of: Callable[[Run], Curve], by_time: bool = False
    ) -> Iterator[LineFigure]:
        panels = [
            panel for own in by_env.values() for panel in _panels(own, curve_of, published, by_time)
        ]
        for start in range(0, len(panels), MAX_PANELS):
            suffix = f"-{start // MAX_PANELS + 1}" if start else ""
            yield LineFigure(name + suffix, title, caption, panels[start : start + MAX_PANELS])

    caption = f"Each line is {_OVER_SEEDS}, as far as all of them got."
    evaluation = [*figures("evaluation", "Evaluation score", caption, evaluation_curve)]
    binned = f"{caption} Training episodes are played with exploration, and averaged in bins."
    training = [*figures("training", "Training score", binned, training_curve)]
    if any(map(has_evaluation_curve, groups)):
        leading, further = evaluation, training
        timed = figures("time", "Evaluation score by time", caption, _time_curve, by_time=True)
    else:
        leading, further = training, evaluation
        timed = figures(
            "time", "Training score by time", binned, _training_time_curve, by_time=True
        )
    tables = [*_score_matrix(groups), _score_table(by_env, published)]
    return Section("Scores", [*leading, *tables]), Section("More curves", [*further, *timed])


def _panels(
    groups: Sequence[Group], curve_of: Callable[[Run], Curve], published: Published, by_time: bool
) -> Iterator[Panel]:
    """Yield a panel of one env for each unit that its runs count their progress in."""
    env = groups[0].env
    by_unit: dict[str, list[Line]] = {}
    for each in groups:
        if curves := [curve for curve in map(curve_of, each.runs) if curve.x.size]:
            x, scores = line_up(curves)
            style = Style(each.variant.number, finished=each.finished)
            line = Line(each.label, style, x, estimate([scores]), curves)
            by_unit.setdefault(_MINUTES if by_time else each.unit, []).append(line)
    for unit, lines in by_unit.items():
        if unit not in (_MINUTES, "updates"):
            lines += published.lines(published.curves(env), reach_of(groups))
        yield Panel(env, capitalised(unit), "Score", lines)


def _score_table(by_env: dict[str, list[Group]], published: Published) -> Table:
    groups = [each for own in by_env.values() for each in own]
    units = list(dict.fromkeys(each.unit for each in groups))
    has_human = any(each.game in SCORES for each in groups)

    def row(
        label: str, of: Group, seeds: int | None, scores: np.ndarray, reach: float
    ) -> list[Cell]:
        cells: list[Cell] = [of.env, label, seeds, estimate([scores]) if scores.size else None]
        if has_human:
            game = of.game if of.game in SCORES and scores.size else None
            cells.append(estimate([normalised(game, scores)]) if game else None)
        return [*cells, *(round(reach) if unit == of.unit else None for unit in units)]

    rows = []
    for env, own in by_env.items():
        rows += [row(each.label, each, len(each.runs), each.scores, each.reach) for each in own]
        if played := next((each for each in own if each.unit != "updates"), None):
            for baseline, curve in published.curves(env).items():
                at = nearest_point(curve, reach_of(own))
                rows.append(
                    row(published.label(baseline), played, None, curve.score[[at]], curve.x[at])
                )
    columns = [Column("Env"), Column("Agent"), count_column("Seeds"), score_column("Score")]
    columns += [percent_column("Human-normalised")] if has_human else []
    columns += [count_column(capitalised(unit)) for unit in units]
    caption = f"Each score is {_OVER_SEEDS}."
    if any(each.scores.size and not each.runs[0].evaluated for each in groups):
        caption += " A run that had no evaluation is scored on its last training episodes."
    if published.baselines:
        caption += (
            f" A baseline has its published score nearest to the runs' end. {CAVEAT} {FOOTNOTE}"
        )
    return Table("scores", "Final scores", caption, columns, rows)


def _score_matrix(groups: Sequence[Group]) -> Iterator[Table]:
    """Yield the table of envs by variants that papers have, if there are several of each."""
    scored = [each for each in groups if each.scores.size]
    cells: dict[tuple[str, str], Estimate] = {}
    for each in scored:
        cells.setdefault((each.env, each.label), estimate([each.scores]))
    envs = list(dict.fromkeys(each.env for each in scored))
    labels = [variant.label for variant in variants_in(scored)]
    if len(envs) < 2 or len(labels) < 2:
        return
    rows: list[list[Cell]]
    if len(envs) >= len(labels):  # a page has more room for rows than for columns
        columns = [Column("Env"), *map(score_column, labels)]
        rows = [[env, *(cells.get((env, label)) for label in labels)] for env in envs]
    else:
        columns = [Column("Variant"), *map(score_column, envs)]
        rows = [[label, *(cells.get((env, label)) for env in envs)] for label in labels]
    caption = f"Each score is {_OVER_SEEDS}."
    yield Table("score-matrix", "Final scores side by side", caption, columns, rows)
