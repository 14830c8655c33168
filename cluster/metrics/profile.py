"""Where a run's time went, from its metrics, and which part held it back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from playfield.replay.common.stopwatch import PARTS

ROLES = ("actor", "learner")
Shares = dict[str, dict[str, float]]  # of each role's wall time, by part

_SATURATED = 0.7  # a role that is busy for less of the time mostly waits for the other


def time_shares(rows: Iterable[Mapping[str, Any]]) -> Shares:
    """A row with speeds covers the time since the last such row."""
    totals, last, covered = defaultdict[tuple[str, str], float](float), 0.0, 0.0
    for row in (row for row in rows if "steps_per_second" in row):
        span, last = row["seconds"] - last, row["seconds"]
        found = [(role, part) for role in ROLES for part in PARTS if f"{role}_{part}" in row]
        covered += span * bool(found)
        for role, part in found:
            totals[role, part] += span * row[f"{role}_{part}"]
    shares = {
        role: {part: totals[role, part] / covered for part in PARTS if (role, part) in totals}
        for role in ROLES
        if covered
    }
    return {
        role: parts | {"waiting": max(0.0, 1 - sum(parts.values()))}
        for role, parts in shares.items()
        if parts
    }


def bottleneck(shares: Shares) -> tuple[str, str] | None:
    """The role that waits least, and its largest part."""
    if not shares:
        return None
    role = min(shares, key=lambda each: shares[each]["waiting"])
    return role, max(shares[role].keys() - {"waiting"}, key=shares[role].__getitem__)


def describe_time(shares: Shares) -> Iterator[str]:
    for role, parts in shares.items():
        listed = ", ".join(f"{part} {share:.0%}" for part, share in parts.items())
        yield f"{role.title()} time: {listed}"
    if found := bottleneck(shares):
        role, part = found
        in_turns = len(shares) > 1 and 1 - shares[role]["waiting"] < _SATURATED
        yield f"Bottleneck: the {role}'s {part}" + "; the two also wait for each other" * in_turns
