"""For ViZDoom, `env_kwargs` are keys of a .cfg, which are read after the scenario's own."""

import re
from typing import Any

from playfield.actors.config import EnvConfig
from playfield.replay.common.errors import InputError, unknown

_REWARDS = (
    *("living", "death", "map_exit", "kill", "item", "secret", "frag", "hit", "hit_taken"),
    *("damage_made", "damage_taken", "health", "armor"),
)
_RENDERED = (
    *("hud", "minimal_hud", "crosshair", "weapon", "decals", "particles", "effects_sprites"),
    *("messages", "corpses", "screen_flashes", "all_frames"),
)
KEYS = (
    *("doom_skill", "doom_map", "doom_scenario_path", "doom_game_path", "game_args"),
    *("episode_timeout", "episode_start_time", "available_buttons", "available_game_variables"),
    *("death_penalty", "hit_taken_penalty", "damage_taken_penalty"),
    *(f"{event}_reward" for event in _REWARDS),
    *(f"render_{part}" for part in _RENDERED),
)
# Gymnasium's ViZDoom env takes these too, but here a setting decides each.
_SETTINGS = {
    "frame_skip": "--frame-skip",
    "max_episode_steps": "--max-episode-steps",
    "max_buttons_pressed": "--doom-buttons",
    "screen_resolution": "--doom-resolution",
    "screen_format": "--grayscale",
    "depth_buffer_enabled": "--doom-depth",
    "labels_buffer_enabled": "--doom-labels",
    "seed": "--seed",
}
_SKILLS = range(1, 6)  # ViZDoom would take the nearest of these in silence
_WORD = re.compile(r"\w+")


def cfg_lines(config: EnvConfig) -> dict[str, str]:
    """Return each keyword as a line of a .cfg, and refuse one that would not be followed."""
    keywords = config.keywords
    keywords.pop("render_mode", None)  # the screen can always be rendered
    for key in keywords:
        if key in _SETTINGS:
            raise InputError(f"env_kwargs has {key!r}; for ViZDoom, give {_SETTINGS[key]}")
        if key not in KEYS:
            raise InputError(f"env_kwargs for {config.env}: {unknown('keyword', key, KEYS)}")
    if "available_game_variables" in keywords and config.doom_variables is not None:
        raise InputError("doom_variables replaces the available_game_variables of env_kwargs")
    if keywords.get("doom_skill", 1) not in _SKILLS:
        raise InputError(f"env_kwargs has doom_skill = {keywords['doom_skill']!r}; give 1 to 5")
    return {key: f"{key} = {_text_of(key, value)}" for key, value in keywords.items()}


def _text_of(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str) and value.isprintable():  # a second line would be another key
        return value
    takes_list = key.startswith("available_")
    if takes_list and isinstance(value, list) and all(_WORD.fullmatch(str(x)) for x in value):
        return "{ " + " ".join(map(str, value)) + " }"
    expected = "a list of names" if takes_list else "a number, true, false or one line of text"
    raise InputError(f"env_kwargs has {key} = {value!r}, which should be {expected}")
