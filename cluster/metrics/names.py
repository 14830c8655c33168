"""TensorBoard and W&B put a chart into the section that its tag starts with: `eval/score`."""

import re
from collections.abc import Mapping
from functools import lru_cache

from playfield.replay.common.stopwatch import PARTS

POSITION = ("seconds", "env_steps", "updates")  # which every line of metrics has
# The first pattern that fits a whole name gives its section, and captures the rest of its tag.
_SECTIONS = {
    "eval": r"eval_(.+)",
    "episodes": r"(score|top_score|episodes|episode_length|lost_episodes)",
    "info": r"info_(.+)",
    "held_out": r"held_out_(.+)",
    "speed": r"(\w+_per_second|captured_updates)",
    "time": rf"((?:actor|learner)_(?:busy|{'|'.join(PARTS)})|data_wait|essential_cores)",
    "workers": r"(actors|weight_lag_versions|\w+_restarts)",
    "replay": r"(?:replay_|(?=dropped_priorities))(.+)",
}


def grouped(scalars: Mapping[str, float]) -> dict[str, float]:
    """Return a line of metrics under its tags, without its position."""
    return {tag_of(name): value for name, value in scalars.items() if name not in POSITION}


@lru_cache(maxsize=4096)
def tag_of(name: str) -> str:
    """Return a metric's name within its section. A plug-in may name a section itself."""
    for section, pattern in _SECTIONS.items():
        if found := re.fullmatch(pattern, name):
            return f"{section}/{found[1]}"
    return name if "/" in name else f"learner/{name}"
