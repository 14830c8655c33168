"""A run's metrics show where its time went, and which part held it back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from playfield.replay.common.stopwatch import PARTS

ROLES = ("actor", "learner")
Shares = dict[str, dict[str, float]]  # of each role's wall time, by part

_SATURATED = 0.7  # a role that is busy for less of the time mostly waits for the other


def time_shares(rows: Iterable[Mapping[str, Any]]) -> Shares:
    """Return each role's shares of the time. A row with speeds covers the time since the last."""
    totals = defaultdict[tuple[str, str], float](float)
    last = covered = 0.0
    for row in rows:
        if "steps_per_second" not in row:
            continue
        span = row["seconds"] - last
        last = row["seconds"]
        found = [(role, part) for role in ROLES for part in PARTS if f"{role}_{part}" in row]
        if found:
            covered += span
        for role, part in found:
            totals[role, part] += span * row[f"{role}_{part}"]
    if not covered:
        return {}
    shares = {}
    for role in ROLES:
        parts: dict[str, float] = {
            part: totals[role, part] / covered for part in PARTS if (role, part) in totals
        }
        if parts:
            shares[role] = parts | {"waiting": max(0.0, 1 - sum(parts.values()))}
    return shares


def bottleneck(shares: Shares) -> tuple[str, str] | None:
    """Return the role that was idle less, and the largest part of its time."""
    if not shares:
        return None
    role = min(shares, key=lambda each: shares[each]["waiting"])
    return role, max(shares[role].keys() - {"waiting"}, key=shares[role].__getitem__)


def describe_time(shares: Shares) -> Iterator[str]:
    """Yield a line for each role, and one that names the bottleneck."""
    for role, parts in shares.items():
        listed = ", ".join(f"{part} {share:.0%}" for part, share in parts.items())
        yield f"{role.title()} time: {listed}"
    if found := bottleneck(shares):
        role, part = found
        in_turns = len(shares) > 1 and 1 - shares[role]["waiting"] < _SATURATED
        remark = "; the two also wait for each other" if in_turns else ""
        yield f"Bottleneck: the {role}'s {part}{remark}"
