"""Published scores are placed beside the runs' here, with their protocols and their sources."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from playfield.cluster.report.baselines import Baseline
from playfield.cluster.report.content import Column, Line, Section, Style, Table
from playfield.cluster.report.curves import Curve
from playfield.cluster.report.groups import Group, listed
from playfield.cluster.report.protocols import compare, points_beside
from playfield.cluster.report.statistics import Estimate

_OVERHANG = 1.25  # how far an axis stretches for a published point, relative to the longest run
FOOTNOTE = "* Published under another protocol than these runs."
CAVEAT = (
    "A published score may be an early point of a much longer run, and a training return lags "
    "behind the policy. A run that anneals for its own budget and is then evaluated has an "
    "advantage over such a score."
)


class Published:
    """This holds the baselines that have scores on the runs' envs."""

    def __init__(self, baselines: Sequence[Baseline], groups: Sequence[Group]) -> None:
        self._given = bool(baselines)
        self._groups = [each for each in groups if each.unit != "updates"]
        self.baselines = [
            baseline
            for baseline in baselines
            if any(points_beside(baseline, each) for each in self._groups)
        ]
        self._comparisons = {each: compare(each, self._groups) for each in self.baselines}

    def label(self, baseline: Baseline) -> str:
        """Return the agent's name, with the footnote's mark if its protocol differs."""
        differences, _ = self._comparisons[baseline]
        return baseline.agent + (" *" if differences else "")

    def curves(self, env: str) -> dict[Baseline, Curve]:
        """Return the curve of each baseline that has played the env."""
        return {each: curve for each in self.baselines if (curve := each.curve(env))}

    def lines(self, curves: dict[Baseline, Curve], reach: float) -> Iterator[Line]:
        """Yield a line for each curve that begins near enough to runs that end at `reach`."""
        for baseline, (frames, scores) in curves.items():
            near = frames <= _OVERHANG * reach
            if not near.any():
                continue
            x, points = frames[near], int(near.sum())
            if x[-1] < reach < frames[-1]:  # the line runs on towards a point that is out of sight
                x = np.append(x, reach)
            style = Style(baseline.number, published=True)
            y = Estimate(np.interp(x, frames, scores))
            yield Line(self.label(baseline), style, x, y, measured=points)

    def notices(self) -> Iterator[str]:
        """Yield a line about the scores that cannot be drawn."""
        if self._given and not self.baselines:
            yield "The baselines have no scores on the envs of these runs, so none is shown."
        reaches: dict[str, float] = {}
        for each in self._groups:
            reaches[each.env] = max(each.reach, reaches.get(each.env, 0))
        if self.baselines and (bare := [env for env in reaches if not self.curves(env)]):
            yield f"The baselines have no scores on these envs: {listed(bare)}."
        far = [
            baseline.agent
            for env, reach in reaches.items()
            for baseline, curve in self.curves(env).items()
            if curve.x[0] > _OVERHANG * reach
        ]
        if far:
            yield f"Only tables have the baselines that begin long after the runs: {listed(far)}."

    def protocol_notices(self) -> Iterator[str]:
        """Yield a line for each rule in which published protocols differ from the runs'."""
        agents: dict[str, list[str]] = {}
        for baseline, (differences, unstated) in self._comparisons.items():
            for difference in differences:
                agents.setdefault(f"differs from ours; {difference}", []).append(baseline.agent)
            if "sticky actions" in unstated:  # the rule that changes scores the most
                agents.setdefault("does not state sticky actions", []).append(baseline.agent)
        for words, names in agents.items():
            many = f"{len(names)} of the {len(self.baselines)} baselines"
            yield f"The protocol of {' and '.join(names) if len(names) <= 2 else many} {words}."

    def section(self) -> Section:
        """Return the table of protocols and sources."""
        rows = []
        for baseline, (differences, unstated) in self._comparisons.items():
            points = [point for each in self._groups for point in points_beside(baseline, each)]
            clauses = (part.strip() for point in points for part in point.protocol.split(";"))
            protocol = "; ".join(dict.fromkeys(filter(None, clauses)))
            source = _credit([point.source for point in points if point.source])
            rows.append(
                [baseline.agent, "; ".join(differences), ", ".join(unstated), protocol, source]
            )
        headings = ("Agent", "Differs from ours", "Not stated", "Protocol", "Source")
        table = Table("baselines", "Protocols and sources", CAVEAT, [*map(Column, headings)], rows)
        return Section("Published baselines", [table] if rows else [])


def nearest_point(curve: Curve, reach: float) -> int:
    """Return the index of the point that is nearest to `reach`, by their ratio."""
    return int(np.abs(np.log((curve.x + 1) / (reach + 1))).argmin())


def _credit(sources: Sequence[str]) -> str:
    """Rows often name one repository, and then a file each. The shared words are the credit."""
    by_position = zip(*(source.split() for source in sources), strict=False)
    shared = takewhile(lambda words: len(set(words)) == 1, by_position)
    return " ".join(words[0] for words in shared) or listed(sources)
