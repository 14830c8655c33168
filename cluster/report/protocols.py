"""Scores are comparable only under one protocol, so the report says where protocols differ."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from playfield.cluster.report.baselines import Baseline, Point, game_key
from playfield.cluster.report.groups import Group, listed
from playfield.cluster.report.variants import differing
from playfield.replay.common.text import value_text

_USUAL_CAP = 108_000  # frames, or 30 minutes of play
# A published protocol is free text. For each rule, the first phrase that is found decides.
_PHRASES = {
    "sticky actions": {
        r"\b(?:no|non|not|without)[ -]sticky|sticky(?: actions)?[ =:]+(?:no|off|false)\b": "0",
        r"sticky(?: actions)?[ =:(p]*(\d*\.\d+|0\b)": r"\1",
        r"sticky": "0.25",
    },
    "action set": {r"minimal action": "minimal", r"\b(?:18|all|full) action": "all 18"},
    "life signal": {
        r"\b(?:no|without) (?:terminal on |episodic )?li[fv]e": "no",
        r"life[ -](?:signal|loss)|episodic life": "yes",
    },
    "reward clipping": {r"unclipped|\b(?:no|without) reward clip": "no", r"\bclip": "yes"},
    "scored on": {
        r"training (?:return|episode|score)": "training episodes",
        r"\beval": "evaluation episodes",
    },
}


def protocol_notices(groups: Sequence[Group]) -> Iterator[str]:
    """Yield a line for each rule that differs between runs of one env, or between Atari games."""
    families: dict[str, list[tuple[Group, dict[str, Any]]]] = {}
    for each in groups:
        if each.game:
            families.setdefault("Atari", []).append((each, each.rules))
        own = {n: v for n, v in each.protocol.items() if not (each.game and n in each.rules)}
        families.setdefault(each.game or each.env, []).append((each, own))
    for family, members in families.items():
        # A rule that is off is left out of a protocol, but a run with no summary has told none.
        names = {name: "none" for _, protocol in members for name in protocol}
        told = [(each, names | protocol) for each, protocol in members if each.scores.size]
        for name in differing(protocol for _, protocol in told):
            users: dict[str, list[str]] = {}
            for each, protocol in told:
                who = f"{each.label} on {each.env}"
                users.setdefault(value_text(protocol[name]), []).append(who)
            uses = ", but ".join(f"{value} ({listed(who)})" for value, who in users.items())
            yield (
                f"The runs on {family} used different protocols, so their scores are not "
                f"comparable: {name} is {uses}."
            )


def stated_rules(protocol: str) -> dict[str, str]:
    """Return the rules that a published protocol states."""
    rules = {}
    for rule, phrases in _PHRASES.items():
        for phrase, meaning in phrases.items():
            if found := re.search(phrase, protocol.lower()):
                value = found.expand(meaning)
                rules[rule] = f"{float(value):g}" if rule == "sticky actions" else value
                break
    return rules


def _our_rules(group: Group) -> dict[str, str]:
    """Return the group's rules in the words of `_PHRASES`, as far as they are known."""
    config, protocol = group.runs[0].config, group.protocol
    rules = {"scored on": protocol["scored on"]} if "scored on" in protocol else {}
    if "sticky_actions" in protocol:
        rules["sticky actions"] = f"{protocol['sticky_actions']:g}"
    if group.game:
        rules["action set"] = "all 18" if config.all_actions else "minimal"
        rules["life signal"] = "yes" if config.life_loss_ends_return else "no"
        rules["reward clipping"] = "no" if config.clip_rewards is False else "yes"
    return rules


def _unusual_cap(group: Group) -> int | None:
    """Return the most frames of an Atari episode, if published scores are unlikely to share it."""
    frames: int = group.protocol.get("max_episode_steps", 0) * group.runs[0].axis[1]
    return frames if group.game and frames not in (0, _USUAL_CAP) else None


def points_beside(baseline: Baseline, group: Group) -> list[Point]:
    """Return the baseline's points on the group's env."""
    return list(baseline.points.get(game_key(group.env), {}).values())


def compare(baseline: Baseline, groups: Sequence[Group]) -> tuple[list[str], list[str]]:
    """Return how the baseline's protocol differs from the runs', and the rules that it omits."""
    differences, unstated = [], []
    for each in groups:
        ours = _our_rules(each)
        if points_beside(baseline, each) and (cap := _unusual_cap(each)):
            differences.append(f"episode cap: usually {_USUAL_CAP:,} frames (ours: {cap:,})")
        for protocol in dict.fromkeys(point.protocol for point in points_beside(baseline, each)):
            theirs = stated_rules(protocol)
            for rule, value in ours.items():
                # The action sets of some games are the same, since they use all 18 actions.
                if (
                    rule == "action set"
                    and value == "minimal"
                    and each.protocol.get("actions") == 18
                ):
                    continue
                if rule not in theirs:
                    unstated.append(rule)
                elif theirs[rule] != value:
                    differences.append(f"{rule}: {theirs[rule]} (ours: {value})")
    return list(dict.fromkeys(differences)), list(dict.fromkeys(unstated))
