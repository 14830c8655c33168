"""Variants are compared over a suite: envs that each of them has played under the same rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from playfield.cluster.report.groups import Group, listed
from playfield.cluster.report.humans import ATARI5_WEIGHTS, SCORES, normalised
from playfield.cluster.report.variants import Variant, differing
from playfield.replay.common.text import value_text

Played = dict[Variant, dict[str, Group]]  # by task: a game, or an env with its protocol


@dataclass(frozen=True)
class Suite:
    """A suite has a group for each of its variants on each of its envs, in the same order."""

    groups: dict[Variant, list[Group]]
    rules: str  # words for its protocol, if the report has Atari runs under several

    @property
    def first(self) -> list[Group]:
        """Return the groups of one variant, which tell what the envs are."""
        return next(iter(self.groups.values()))

    @property
    def scale(self) -> Literal["raw", "human", "min-max"]:
        """Return how scores of different envs are made comparable."""
        if len(self.first) == 1:
            return "raw"
        return "human" if self.first[0].game in SCORES else "min-max"

    @property
    def title(self) -> str:
        """Return the words for the envs."""
        count = len(self.first)
        envs = {"raw": self.first[0].env, "human": f"{count} Atari games"}
        return envs.get(self.scale, f"{count} envs") + self.rules

    def normalised(self, env: int, scores: np.ndarray) -> np.ndarray:
        """Return scores of the env at this index on the suite's scale."""
        if self.scale == "raw":
            return scores
        if self.scale == "human":
            return normalised(str(self.first[env].game), scores)
        # Final scores alone would give no range on an env that every run solves.
        runs = [run for groups in self.groups.values() for run in groups[env].runs]
        curves = (history.score for run in runs for history in (run.evaluations, run.training))
        seen = np.concatenate([*curves, *(groups[env].scores for groups in self.groups.values())])
        return np.asarray(100 * (scores - seen.min()) / (np.ptp(seen) or 1))

    def strata(self, variant: Variant) -> list[np.ndarray]:
        """Return the variant's normalised final scores on each env."""
        return [self.normalised(env, each.scores) for env, each in enumerate(self.groups[variant])]


def find_suites(groups: Sequence[Group]) -> list[Suite]:
    """Return the suites that have something to compare or to aggregate.

    If variants played different envs, one suite has the most variants and another the most envs.
    """
    suites = []
    for rules, played in _families(groups):
        choices = [set(tasks) for tasks in played.values()]
        choices.append(set.intersection(*choices))
        possible = [_suite(played, sorted(tasks), rules) for tasks in choices if tasks]
        if possible := [suite for suite in possible if _is_informative(suite)]:
            widest = max(possible, key=lambda suite: (len(suite.groups), len(suite.first)))
            longest = max(possible, key=lambda suite: (len(suite.first), len(suite.groups)))
            suites += [widest] if widest == longest else [widest, longest]
    return sorted(suites, key=lambda suite: -len(suite.first))


def find_atari5_suites(groups: Sequence[Group]) -> list[Suite]:
    """Return, for each protocol, the variants that have played the five games."""
    suites = (_suite(played, list(ATARI5_WEIGHTS), rules) for rules, played in _families(groups))
    return [suite for suite in suites if suite.groups]


def left_out(suite: Suite, groups: Sequence[Group]) -> str:
    """Return a sentence about the variants that have played only some of the envs, if any has."""
    envs = {each.env for each in suite.first}
    others = [e.variant.label for e in groups if e.env in envs and e.variant not in suite.groups]
    if not others:
        return ""
    return f" These have no final score on each env under this protocol: {listed(others)}."


def _is_informative(suite: Suite) -> bool:
    if len(suite.first) > 1:
        # A variant's scores between its own lowest and highest say nothing.
        return suite.scale == "human" or len(suite.groups) > 1
    return len(suite.groups) > 1 and any(own[0].scores.size > 1 for own in suite.groups.values())


def _suite(played: Played, tasks: Sequence[str], rules: str) -> Suite:
    whole = [variant for variant in sorted(played) if played[variant].keys() >= set(tasks)]
    return Suite({variant: [played[variant][task] for task in tasks] for variant in whole}, rules)


def _families(groups: Sequence[Group]) -> Iterator[tuple[str, Played]]:
    """Yield the scored Atari games under each protocol, and then all other envs together."""
    scored = [each for each in groups if each.scores.size]
    games = [each for each in scored if each.game in SCORES]
    absent = {name: "none" for each in games for name in each.rules}
    names = differing(absent | each.rules for each in games)
    families: dict[str, Played] = {}
    for each in games:
        rules = "".join(f", {name} {value_text((absent | each.rules)[name])}" for name in names)
        # Two ids may lead to one game under the same rules, and its seeds must count once.
        families.setdefault(rules, {}).setdefault(each.variant, {}).setdefault(str(each.game), each)
    yield from families.items()
    others: Played = {}
    for each in scored:
        if each.game not in SCORES:
            task = f"{each.env} {sorted(each.protocol.items())}"
            others.setdefault(each.variant, {})[task] = each
    if others:
        yield "", others
