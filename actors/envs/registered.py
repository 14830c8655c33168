"""A registered id is made here with the user's `env_kwargs`."""

import inspect
import re
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from playfield.actors.config import EnvConfig
from playfield.replay.common.errors import InputError, unknown

_UNEXPECTED = re.compile(r"unexpected keyword argument '(.+?)'")


def make_registered(config: EnvConfig, entry: Registration, **options: Any) -> gym.Env[Any, Any]:
    """Return what `gym.make` does, and name a keyword that the env does not take."""
    keywords = config.keywords
    try:
        return gym.make(entry.id, **({"disable_env_checker": True} | keywords | options))
    except TypeError as error:
        found = _UNEXPECTED.search(str(error))
        if found is None or found[1] not in keywords:
            raise
        known = [name for name in _keywords_of(entry) if name != found[1]]
        problem = unknown("keyword", found[1], known)
        raise InputError(f"env_kwargs for {config.env}: {problem}") from error


def _keywords_of(entry: Registration) -> list[str]:
    creator: Any = entry.entry_point
    if isinstance(creator, str):
        creator = load_env_creator(creator)
    parameters = inspect.signature(creator).parameters
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    names = [name for name, each in parameters.items() if each.kind in named]
    return [*names, "max_episode_steps"]
