"""The seeds of one variant on one env are a group, in which no seed counts twice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from playfield.cluster.report.runs import Run
from playfield.cluster.report.variants import Variant, variants_of

_MOST_LISTED = 6


@dataclass(frozen=True, eq=False)
class Group:
    """A group is a variant's runs on one env, under one protocol. All have finished, or none."""

    variant: Variant
    runs: list[Run]

    @property
    def env(self) -> str:
        """Return the env that the runs played."""
        return self.runs[0].config.env

    @property
    def game(self) -> str | None:
        """Return the env's ROM, if it is an Atari game."""
        return self.runs[0].game

    @property
    def finished(self) -> bool:
        """Tell whether the runs have finished."""
        return self.runs[0].finished

    @property
    def label(self) -> str:
        """Return the words for the group in a legend or a table."""
        return self.variant.label + ("" if self.finished else " (unfinished)")

    @property
    def unit(self) -> str:
        """Return the unit that the runs' progress is shown in."""
        return self.runs[0].axis[0]

    @property
    def reach(self) -> float:
        """Return how far the runs got on average, in that unit."""
        return float(np.mean([run.steps * run.axis[1] for run in self.runs]))

    @property
    def scores(self) -> np.ndarray:
        """Return the final scores of the runs that have one."""
        return np.array([run.score for run in self.runs if run.finished and run.score is not None])

    @property
    def protocol(self) -> dict[str, Any]:
        """Return the rules that the scores are under, or none if the runs have not told them."""
        first = self.runs[0]
        known = {name: value for name, value in first.protocol.items() if name != "env"}
        known |= {"the env's code": first.env_code} if first.env_code else {}
        episodes = "evaluation episodes" if first.evaluated else "training episodes"
        return known | ({"scored on": episodes} if self.scores.size else {})

    @property
    def rules(self) -> dict[str, Any]:
        """Return the part of the protocol that different games can share."""
        return {name: value for name, value in self.protocol.items() if name != "actions"}


def group_runs(runs: Sequence[Run]) -> tuple[list[Group], list[str]]:
    """Return the groups, by env and then by variant, and a notice of each repeated seed."""
    variants = variants_of(runs)
    kept: dict[tuple[Variant, str, str, int], Run] = {}
    notices = []
    # The choice must not depend on the score, or repeating a seed would improve the result.
    for run in sorted(
        runs, key=lambda each: (True, 0) if each.finished else (False, each.steps), reverse=True
    ):
        config = run.config
        first = kept.setdefault((variants[run], config.env, run.env_code, config.seed), run)
        if first is not run:
            notices.append(
                f"{run.place} is left out: it repeats seed {config.seed} of {first.place}, "
                "with the same settings and code."
            )
    groups: dict[Any, Group] = {}
    for run in sorted(kept.values(), key=lambda each: each.config.seed):
        scoring = (repr(sorted(run.protocol.items())), run.evaluated) if run.finished else None
        key = run.config.env, run.env_code, variants[run], scoring
        groups.setdefault(key, Group(variants[run], [])).runs.append(run)
    ordered = sorted(groups.values(), key=lambda each: (each.env, each.variant, not each.finished))
    return ordered, _at_most_a_few(notices)


def _at_most_a_few(notices: list[str]) -> list[str]:
    if len(notices) <= _MOST_LISTED:
        return notices
    return [*notices[:3], f"{len(notices) - 3:,} more runs are left out, since they repeat a seed."]


def variants_in(groups: Iterable[Group]) -> list[Variant]:
    """Return the variants of these groups, in the order of the legends."""
    return sorted({each.variant for each in groups})


def code_notices(groups: Sequence[Group]) -> Iterator[str]:
    """Yield a line if variants ran different code, and one if a run's code changed on the way."""
    variants = variants_in(groups)
    codes = dict.fromkeys(variant.settings["code"] for variant in variants)
    if len(codes) > 1:
        yield (
            f"The runs were trained by different code ({listed(codes)}). "
            "Runs of different code are never pooled."
        )
    if mixed := [run.place for each in groups for run in each.runs if len(run.code) > 1]:
        yield f"These runs were resumed with other code than they began with: {listed(mixed)}."


def untrained_notices(groups: Sequence[Group]) -> Iterator[str]:
    """Yield a line about the runs that learned nothing, whose settings would all seem to tie."""
    runs = (run for each in groups for run in each.runs)
    if idle := [run.place for run in runs if run.finished and not run.updates]:
        yield f"These runs ended in their warm-up, before any update: {listed(idle)}."


def listed(items: Iterable[str]) -> str:
    """Return the first few distinct items, and the number of the rest. A label may hold commas."""
    distinct = list(dict.fromkeys(items))
    rest = len(distinct) - _MOST_LISTED
    return "; ".join(distinct[:_MOST_LISTED]) + (f"; and {rest:,} more" if rest > 0 else "")


def reach_of(groups: Sequence[Group]) -> float:
    """Return the most frames or steps that any of these groups has played."""
    return max((each.reach for each in groups if each.unit != "updates"), default=0)
