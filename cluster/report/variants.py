"""Runs that have the same name, settings and code are one variant, which gets a short label."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from playfield.cluster.report.runs import Code, Run
from playfield.replay.common.text import printable, value_text

_NAMED_SETTINGS = 3  # if more differ, a label names only enough to tell the variants apart
_LEADING = ("algo", "preset")  # these explain the most of the other differences
_LONGEST_VALUE = 40  # characters in a label


@dataclass(frozen=True, order=True)
class Variant:
    """A variant is one experiment, which may have played several envs with several seeds."""

    number: int  # from 0, in the order of the legends
    label: str
    settings: Mapping[str, Any] = field(compare=False)  # with `code`, a short form of its hashes


def variants_of(runs: Sequence[Run]) -> dict[Run, Variant]:
    """Return each run's variant."""
    families: dict[str, dict[Any, list[Run]]] = {}  # by how their labels begin
    for run in runs:
        identity = run.config.name, run.code, repr(sorted(run.settings.items()))
        family = families.setdefault(run.config.name or run.config.algo, {})
        family.setdefault(identity, []).append(run)
    variants: dict[Run, Variant] = {}
    labels: set[str] = set()
    for title, family in families.items():
        members = [(_shown_settings(own[0]), own) for own in family.values()]
        names = _telling([settings for settings, _ in members])
        for settings, own in sorted(members, key=lambda each: _order(each[0], names)):
            label = _label(title, settings, names)
            while label in labels:  # long values may differ only in the part that was cut
                label += "'"
            variants |= dict.fromkeys(own, Variant(len(labels), label, settings))
            labels.add(label)
    return variants


def differing(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the names that have more than one value, among the mappings that have them."""
    values: dict[str, set[str]] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            values.setdefault(name, set()).add(value_text(value))
    return [name for name, seen in values.items() if len(seen) > 1]


def _shown_settings(run: Run) -> dict[str, Any]:
    """A setting that is not set is `auto` or `none`, as the command's help has it."""
    known = run.settings.keys() & type(run.config).model_fields.keys()
    unset = {name: run.config.shown(name, None) for name in known if run.settings[name] is None}
    return run.settings | unset | {"code": _code_text(run.code)}


def _code_text(code: Code) -> str:
    if code == {(None, None)}:
        return "unrecorded"
    return hashlib.sha256(repr(sorted(map(repr, code))).encode()).hexdigest()[:7]


def _telling(choices: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the settings that the labels of these choices name."""
    names = differing(choices)
    if len(names) <= _NAMED_SETTINGS:
        return names

    def told_apart(*by: str) -> int:
        return len({tuple(value_text(each.get(name)) for name in by) for each in choices})

    chosen: list[str] = [name for name in _LEADING if name in names]
    while told_apart(*chosen) < told_apart(*names):
        chosen.append(max(names, key=lambda name: told_apart(*chosen, name)))
    return chosen


def _order(settings: Mapping[str, Any], names: Sequence[str]) -> list[tuple[float, str]]:
    """Numbers go by their size, so that 10 comes after 3."""
    values = [settings.get(name) for name in names]
    return [(each, "") if isinstance(each, int | float) else (0, str(each)) for each in values]


def _label(title: str, settings: Mapping[str, Any], names: Sequence[str]) -> str:
    def shortened(value: Any) -> str:
        """A tuner's numbers have many digits. Of a long path, the end tells most."""
        text = value_text(float(f"{value:.5g}") if isinstance(value, float) else value)
        return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"

    named = [f"{name} {shortened(settings[name])}" for name in names if name in settings]
    return printable(", ".join([title, *named]))
