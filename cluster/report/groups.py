"""Runs are grouped as the seeds of one experiment, and experiments are told apart."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from playfield.actors.envs.atari.vector import game_of
from playfield.cluster.report.runs import Run

_NAMED_SETTINGS = 3  # in a label


@dataclass(frozen=True, order=True)
class Variant:
    """A variant is one choice of settings, which may have played several envs."""

    number: int
    label: str
    settings: Mapping[str, Any] = field(compare=False)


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
        return game_of(self.env)

    @property
    def finished(self) -> bool:
        """Tell whether the runs have finished."""
        return self.runs[0].finished

    @property
    def scores(self) -> list[float]:
        """Return the final scores of the runs that have one."""
        return [run.score for run in self.runs if run.finished and run.score is not None]

    @property
    def protocol(self) -> dict[str, Any]:
        """Return the rules that the scores are under, or none if the runs have not told them."""
        first = self.runs[0]
        known = {name: value for name, value in first.protocol.items() if name != "env"}
        games = "evaluation episodes" if first.evaluated else "training episodes"
        return known | ({"scored on": games} if self.scores else {})

    @property
    def rules(self) -> dict[str, Any]:
        """Return the part of the protocol that different games can share."""
        return {name: value for name, value in self.protocol.items() if name != "actions"}


def group(runs: Sequence[Run]) -> list[Group]:
    """Sort the runs into groups, by env and then by variant."""
    choices = list({repr(run.settings): run.settings for run in runs}.values())
    variants = {
        repr(settings): Variant(number, _label(number, settings, choices), settings)
        for number, settings in enumerate(choices, 1)
    }
    groups: dict[Any, Group] = {}
    for run in sorted(runs, key=lambda each: each.config.seed):
        variant = variants[repr(run.settings)]
        scoring = (repr(run.protocol), run.evaluated) if run.finished else None
        key = run.config.env, variant, scoring
        groups.setdefault(key, Group(variant, [])).runs.append(run)
    return sorted(groups.values(), key=lambda each: (each.env, each.variant, not each.finished))


def _label(number: int, settings: Mapping[str, Any], choices: Sequence[Mapping[str, Any]]) -> str:
    names = _differing(each for each in choices if each["algo"] == settings["algo"])
    if len(names) > _NAMED_SETTINGS:
        names = ["preset"] if "preset" in names else []
    named = (f"{name} {'auto' if settings[name] is None else settings[name]}" for name in names)
    return ", ".join([f"{number}: {settings['algo']}", *(each[:40] for each in named)])


def _differing(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    """The names that have more than one value, among the mappings that have them."""
    values: dict[str, set[str]] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            values.setdefault(name, set()).add(repr(value))
    return [name for name, seen in values.items() if len(seen) > 1]


def differing_settings(variants: Sequence[Variant]) -> list[str]:
    """Return the settings in which these variants differ."""
    return _differing(each.settings for each in variants)


def protocol_notices(groups: Sequence[Group]) -> list[str]:
    """Return a line for each rule that differs between runs of one game, or between Atari games."""
    families: dict[str, list[tuple[Group, dict[str, Any]]]] = {}
    for each in groups:
        if each.game:
            families.setdefault("Atari", []).append((each, each.rules))
        own = {n: v for n, v in each.protocol.items() if not (each.game and n in each.rules)}
        families.setdefault(each.game or each.env, []).append((each, own))
    notices = []
    for family, members in families.items():
        for name in _differing(protocol for _, protocol in members):
            users: dict[str, list[str]] = {}
            for each, protocol in members:
                if name in protocol:
                    who = f"variant {each.variant.number} on {each.env}"
                    users.setdefault(str(protocol[name]), []).append(who)
            uses = "; ".join(f"{value} for {', '.join(who)}" for value, who in users.items())
            notices.append(
                f"The runs on {family} used different protocols, so their scores are not "
                f"comparable ({name}: {uses})."
            )
    return notices
