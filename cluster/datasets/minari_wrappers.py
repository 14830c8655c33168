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
    """A wrapper is known by its class's name and module, and the arguments that it was given."""

    name: str
    module: str
    options: dict[str, Any]

    @property
    def is_gymnasiums(self) -> bool:
        """Return whether it is one of Gymnasium's own."""
        return self.module.startswith("gymnasium.wrappers")


def wrappers_of(spec: Registration | None) -> list[Wrapper]:
    """Return the wrappers that matter, from the innermost to the outermost."""
    if spec is None:
        return []
    wrappers = []
    for listed in spec.additional_wrappers:
        module = listed.entry_point.partition(":")[0]
        wrapper = Wrapper(listed.name, module, as_stored(listed.kwargs or {}))
        if not (wrapper.is_gymnasiums and wrapper.name in _BYSTANDERS):
            wrappers.append(wrapper)
    return wrappers


def are_alike(ours: list[Wrapper], theirs: list[Wrapper]) -> bool:
    """Compare all but their modules, which differ between a script and an import of it."""
    own = [(each.name, each.options) for each in ours]
    other = [(each.name, each.options) for each in theirs]
    return own == other


def as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """Return arguments as they are after a trip through JSON, which turns tuples to lists."""
    stored: dict[str, Any] = json.loads(json.dumps(options, default=repr))
    return stored
