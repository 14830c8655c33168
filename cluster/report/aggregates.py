"""A suite gets aggregate scores, performance profiles and probabilities of improvement here."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from playfield.cluster.report import statistics
from playfield.cluster.report.baselines import Baseline
from playfield.cluster.report.content import (
    Cell,
    Column,
    IntervalFigure,
    Line,
    LineFigure,
    Panel,
    Part,
    Section,
    Style,
    Table,
    capitalised,
    count_column,
    percent_column,
)
from playfield.cluster.report.curves import Curve, line_up
from playfield.cluster.report.groups import listed, reach_of
from playfield.cluster.report.humans import atari5
from playfield.cluster.report.published import CAVEAT, FOOTNOTE, Published, nearest_point
from playfield.cluster.report.results import evaluation_curve, has_evaluation_curve, training_curve
from playfield.cluster.report.statistics import Estimate, Statistic, estimate
from playfield.cluster.report.suites import Suite

MAX_PAIRED_VARIANTS = 12  # with more, only the best one is compared with the others
_MAX_DRAWN_PAIRS = 15
_THRESHOLDS = 201
_AGGREGATES = {
    "IQM": statistics.interquartile_mean,
    "Median": statistics.median,
    "Mean": statistics.mean,
    "Optimality gap": statistics.optimality_gap,
}
_AXES = {
    "raw": "Final score",
    "human": "Human-normalised score (%)",
    "min-max": "Min-max normalised score (%)",
}
_SCALES = {
    "raw": "",
    "human": " A random player scores 0%, and a human games tester 100%.",
    "min-max": " On each env, 0% is the lowest point of any run's curves and 100% the highest.",
}
_INTERVALS = "Intervals are 95% stratified bootstrap intervals."


def atari5_section(suite: Suite, published: Published, suffix: str) -> Section:
    """Return the Atari-5 estimate over training, and at its end."""
    caption = (
        "Atari-5 estimates the median human-normalised score over all 57 games, from the mean "
        f"scores of five. {_INTERVALS}"
    )
    rows: list[list[Cell]] = []
    for variant, groups in suite.groups.items():
        runs = sum(each.scores.size for each in groups)
        frames = None if groups[0].unit == "updates" else round(np.mean([e.reach for e in groups]))
        rows.append([variant.label, estimate(suite.strata(variant), atari5), frames, runs])
    baselines = _published_curves(suite, published, atari5)
    for baseline, curve in baselines.items():
        at = nearest_point(curve, _reach(suite))
        rows.append(
            [published.label(baseline), Estimate(curve.score[at]), round(curve.x[at]), None]
        )
    columns = [
        Column("Agent"),
        percent_column("Atari-5"),
        count_column("Frames"),
        count_column("Runs"),
    ]
    notes = f"{caption} {CAVEAT} {FOOTNOTE}" if baselines else caption
    table = Table(f"atari5{suffix}", "Atari-5 estimate", notes, columns, rows)
    axis = "Human-normalised median (%)"
    title = f"Atari-5 estimate{suite.rules}"
    figures = _progress(
        Part(f"atari5-curve{suffix}", title, caption), axis, suite, published, atari5
    )
    return Section(f"Atari-5{suite.rules}", [*figures, table])


def suite_section(suite: Suite, published: Published, suffix: str, remark: str) -> Section:
    """Return the comparison of the suite's variants."""
    parts = [*_aggregates(suite, suffix, remark)]
    if suite.scale != "raw":
        caption = f"Each line is the interquartile mean (IQM) of all runs. {_INTERVALS}"
        if _published_curves(suite, published, statistics.interquartile_mean):
            caption += " A baseline's line is that of its mean scores on the envs."
        part = Part(f"aggregate-curve{suffix}", f"IQM over {suite.title}", caption)
        parts += _progress(
            part, _AXES[suite.scale], suite, published, statistics.interquartile_mean
        )
    parts += [_profiles(suite, suffix), *_improvements(suite, suffix)]
    return Section(f"{'Comparison on' if suite.scale == 'raw' else 'Over'} {suite.title}", parts)


def _aggregates(suite: Suite, suffix: str, remark: str) -> Iterator[Part]:
    labels = [variant.label for variant in suite.groups]
    styles = [Style(variant.number) for variant in suite.groups]
    strata = [suite.strata(variant) for variant in suite.groups]
    name = f"aggregates{suffix}"
    if suite.scale == "raw":  # whose numbers are in the table of final scores
        caption = f"Each mark is the interquartile mean (IQM) of the seeds. {_INTERVALS}{remark}"
        scores = [estimate(own) for own in strata]
        title = f"Final score on {suite.title}"
        yield IntervalFigure(name, title, caption, labels, styles, {"IQM": scores})
        return
    estimates = {
        heading: [estimate(own, statistic) for own in strata]
        for heading, statistic in _AGGREGATES.items()
    }
    title = f"{_AXES[suite.scale]} over {suite.title}"
    caption = f"{_INTERVALS}{_SCALES[suite.scale]} A smaller optimality gap is better.{remark}"
    yield IntervalFigure(name, title, caption, labels, styles, dict(estimates))
    rows: list[list[Cell]] = [
        [label, *own, sum(runs.size for runs in scores)]
        for label, scores, *own in zip(labels, strata, *estimates.values(), strict=True)
    ]
    columns = [Column("Variant"), *map(percent_column, estimates), count_column("Runs")]
    envs = f"The envs are {listed(each.env for each in suite.first)}."
    yield Table(name, title, envs, columns, rows)


def _progress(
    part: Part, y_label: str, suite: Suite, published: Published, statistic: Statistic
) -> Iterator[LineFigure]:
    """Yield the statistic over training, if any variant has a curve for every run."""
    evaluated = all(has_evaluation_curve(each) for own in suite.groups.values() for each in own)
    curve_of = evaluation_curve if evaluated else training_curve
    by_unit: dict[str, list[Line]] = {}
    for variant, groups in suite.groups.items():
        curves = [curve_of(run) for each in groups for run in each.runs]
        if all(curve.x.size for curve in curves) and len({each.unit for each in groups}) == 1:
            x, scores = line_up(curves)
            by_env = np.split(scores, np.cumsum([len(each.runs) for each in groups])[:-1], axis=1)
            strata = [suite.normalised(env, own) for env, own in enumerate(by_env)]
            line = Line(variant.label, Style(variant.number), x, estimate(strata, statistic))
            by_unit.setdefault(groups[0].unit, []).append(line)
    panels = []
    for unit, lines in by_unit.items():
        if unit != "updates":
            lines += published.lines(_published_curves(suite, published, statistic), _reach(suite))
        episodes = "evaluation episodes" if evaluated else "training episodes"
        panels.append(Panel(episodes, capitalised(unit), y_label, lines))
    if panels:
        yield LineFigure(part.name, part.title, part.caption, panels)


def _reach(suite: Suite) -> float:
    return reach_of([each for own in suite.groups.values() for each in own])


def _published_curves(
    suite: Suite, published: Published, statistic: Statistic
) -> dict[Baseline, Curve]:
    """Return the statistic of each baseline, at the frames where it has a score on every env."""
    by_env = [published.curves(each.env) for each in suite.first]
    found = {}
    for baseline in published.baselines:
        curves = [own[baseline] for own in by_env if baseline in own]
        if len(curves) < len(by_env):
            continue
        x = np.array(sorted(set.intersection(*(set(curve.x) for curve in curves))))
        strata = [suite.normalised(n, np.interp(x, *own)[:, None]) for n, own in enumerate(curves)]
        if x.size:
            found[baseline] = Curve(x, statistic(strata))
    return found


def _profiles(suite: Suite, suffix: str) -> LineFigure:
    strata = {variant: suite.strata(variant) for variant in suite.groups}
    scores = np.concatenate([runs for own in strata.values() for runs in own])
    low, high = scores.min(), scores.max()
    if suite.scale == "human":  # a few games reach thousands of percent, and would fill the axis
        low = min(0, np.percentile(scores, 5, method="lower"))
        high = np.percentile(scores, 95, method="higher")
    margin = 0.02 * (high - low) or 1
    thresholds = np.linspace(low - margin, high + margin, _THRESHOLDS)
    lines = [
        Line(v.label, Style(v.number), thresholds, statistics.performance_profile(own, thresholds))
        for v, own in strata.items()
    ]
    panel = Panel(suite.title, _AXES[suite.scale], "Share of runs with a higher score", lines)
    caption = f"A line that is above another everywhere is better at every threshold. {_INTERVALS}"
    return LineFigure(f"profiles{suffix}", "Performance profiles", caption, [panel], profile=True)


def _improvements(suite: Suite, suffix: str) -> Iterator[Part]:
    strata = {variant: suite.strata(variant) for variant in suite.groups}
    ranked = sorted(strata, key=lambda each: -float(statistics.interquartile_mean(strata[each])))
    with_best = [(ranked[0], other) for other in ranked[1:]]
    pairs = list(combinations(ranked, 2)) if len(ranked) <= MAX_PAIRED_VARIANTS else with_best
    if not pairs:
        return
    chances = {
        (x, y): statistics.probability_of_improvement(strata[x], strata[y]) for x, y in pairs
    }
    name, title = f"improvement{suffix}", f"Probability of improvement on {suite.title}"
    caption = (
        "This is the chance that a run of X ends with a higher score than a run of Y on the same "
        "env. X has the higher IQM. An interval that includes 0.5 leaves open which is better."
    )
    drawn = pairs if len(pairs) <= _MAX_DRAWN_PAIRS else with_best
    labels = [f"X: {x.label}\nY: {y.label}" for x, y in drawn]
    styles = [Style(y.number) for _, y in drawn]
    panel = [chances[pair] for pair in drawn]
    yield IntervalFigure(
        name, title, caption, labels, styles, {"P(X > Y)": panel}, probability=True
    )
    columns = [Column("X"), Column("Y"), Column("P(X > Y)", "{:.2f}".format)]
    rows: list[list[Cell]] = [[x.label, y.label, chance] for (x, y), chance in chances.items()]
    yield Table(name, title, _INTERVALS, columns, rows)
