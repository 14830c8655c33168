"""Runs and datasets record the settings that an env really plays under, which are found here."""

import json
from collections.abc import Mapping
from typing import Any

from playfield.actors.config import ATARI_SETTINGS, DOOM_SETTINGS, EnvConfig
from playfield.actors.envs.interfaces import EnvSpec, Rules
from playfield.replay.common.errors import InputError
from playfield.replay.common.text import without_secrets
from playfield.replay.spec import ObsSpec

_EMULATOR_SETTINGS = ("frame_skip", "max_pool", *ATARI_SETTINGS, *DOOM_SETTINGS)
# What an env with no emulator does in effect, so that asking for it is no mistake.
_WITHOUT_EMULATOR = {
    "frame_skip": 1,
    "max_pool": False,
    "max_noops": 0,
    "life_loss_ends_return": False,
}
_UNSEEN_CUES = {"doom/basic_audio": "sound", "doom/basic_notifications": "notifications"}


def describe_env(
    config: EnvConfig,
    rules: Rules,
    obs: ObsSpec,
    image_settings: Mapping[str, Any],
    num_actions: int,
    action_names: tuple[str, ...],
    step_limit: int,
) -> EnvSpec:
    """Build an env's spec. A setting that this env has no use for is recorded at its default."""
    clips = rules.is_atari if config.clip_rewards is None else config.clip_rewards
    unused = (*_EMULATOR_SETTINGS, "grayscale", "image_bytes")
    settings = {name: _default(name) for name in unused}
    settings |= {**rules.settings, **image_settings}
    settings |= {"frame_stack": obs.stack, "clip_rewards": clips, "max_episode_steps": step_limit}
    protocol = {"env": config.env, "actions": num_actions, **rules.protocol}
    protocol["max_episode_steps"] = step_limit
    # These are left out unless they are set, so that older datasets still match their envs.
    if config.env_kwargs:
        protocol["env_kwargs"] = without_secrets(config.env_kwargs)
    if config.wrapper:
        protocol["wrapper"] = config.wrapper
    return EnvSpec(obs, num_actions, clips, protocol, action_names, settings)


def ignored_settings(asked: Mapping[str, Any], spec: EnvSpec) -> list[str]:
    """Return the names of those `asked` for that this env would not follow."""
    ignored = []
    for name in _EMULATOR_SETTINGS:
        in_effect = [None, spec.settings[name]]
        if name in _WITHOUT_EMULATOR and spec.settings[name] == _default(name):
            in_effect.append(_WITHOUT_EMULATOR[name])
        if asked.get(name) not in in_effect:
            ignored.append(name)
    return ignored


def refuse_ignored(asked: Mapping[str, Any], spec: EnvSpec) -> None:
    """Refuse a setting or a cue that would be dropped, since that is another experiment."""
    env = spec.protocol["env"]
    if cue := _UNSEEN_CUES.get(env):
        raise InputError(f"{env} gives its cue by {cue}, which agents here do not observe")
    _refuse_contradictions(asked, json.loads(spec.protocol.get("env_kwargs", "{}")), spec)
    if ignored := ignored_settings(asked, spec):
        name = ignored[0]
        used = spec.settings[name] != _default(name)
        reason = f"plays with {spec.settings[name]!r}" if used else "has no use for that setting"
        if changes := [each for each in ("env_kwargs", "wrapper") if each in spec.protocol]:
            reason += f" under this {' and '.join(changes)}"
        raise InputError(f"{name} = {asked[name]!r}, but {env} {reason}")


def _refuse_contradictions(
    asked: Mapping[str, Any], keywords: Mapping[str, Any], spec: EnvSpec
) -> None:
    """Refuse a setting that contradicts a keyword, where the settings in force do not show it."""
    limit = keywords.get("max_episode_steps", -1)
    if limit != -1 and asked.get("max_episode_steps") not in (None, limit):
        raise InputError(
            f"max_episode_steps = {asked['max_episode_steps']}, but env_kwargs has {limit}"
        )
    is_gray = spec.is_atari and keywords.get("obs_type") == "grayscale"
    if is_gray and asked.get("grayscale") is False:
        raise InputError("grayscale = False, but env_kwargs has obs_type 'grayscale'")


def _default(name: str) -> Any:
    return EnvConfig.model_fields[name].default
