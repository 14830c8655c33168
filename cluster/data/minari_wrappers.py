"""The wrappers that an env's spec lists. They are read as names and arguments, and never run."""

import json
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec as Registration

# These change nothing that an agent sees or is paid.
_BYSTANDERS = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}


class Wrapper(NamedTuple):
    name: str
    module: str
    options: dict[str, Any]

    @property
    def is_gymnasiums(self) -> bool:
        return self.module.startswith("gymnasium.wrappers")


def wrappers_of(spec: Registration | None) -> list[Wrapper]:
    """Return those that matter, from the innermost to the outermost."""
    wrappers = [
        Wrapper(each.name, each.entry_point.partition(":")[0], as_stored(each.kwargs or {}))
        for each in (spec.additional_wrappers if spec else ())
    ]
    return [each for each in wrappers if not (each.is_gymnasiums and each.name in _BYSTANDERS)]


def are_alike(ours: list[Wrapper], theirs: list[Wrapper]) -> bool:
    """Compare all but their modules, which differ between a script and an import of it."""
    own, other = ([(each.name, each.options) for each in side] for side in (ours, theirs))
    return own == other


def as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """Return arguments as they are after a trip through JSON, which turns tuples to lists."""
    stored: dict[str, Any] = json.loads(json.dumps(options, default=repr))
    return stored
