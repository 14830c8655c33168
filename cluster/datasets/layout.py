"""The spaces of a dataset and of an env are compared here."""

from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import spaces

from playfield.actors.config import EnvConfig
from playfield.actors.envs.make import make_gym_envs
from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import DatasetFolder
from playfield.replay.datasets.formats.spaces import Actions, Space, leaves, name_of


class Playable:
    """This holds the facts of an env as Playfield plays it under these settings."""

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        # This imports the env's module, and refuses an env that cannot be played.
        with closing(make_gym_envs(config, [0])) as envs:
            self.spec = envs.spec
            self.observations = envs.observation_space
            self.actions = envs.action_space
            self.rules = envs.rules


def difference(ours: Space, theirs: Space) -> str | None:
    """Say how our observations differ from theirs, in anything but order and bounds."""
    own = leaves(ours)
    other = leaves(theirs)
    if own.keys() != other.keys():
        own_names = sorted(map(name_of, own))
        other_names = sorted(map(name_of, other))
        return f"the entries {own_names}, where the source has {other_names}"
    for keys, space in own.items():
        if _form(space) != _form(other[keys]):
            forms = f"{_form(space)}, where the source has {_form(other[keys])}"
            return f"{name_of(keys)!r} as {forms}"
    return None


def _form(space: Space) -> str:
    if isinstance(space, spaces.Discrete):
        return f"one of {space.n} values"
    if isinstance(space, spaces.MultiDiscrete):
        return f"choices among {space.nvec.tolist()} values"
    return f"an array of shape {space.shape}"


def checked_choice(space: Space, value: Any) -> Any:
    """Refuse a discrete value outside its space, which would set another's one-hot place."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if not np.all((space.start <= value) & (value < count + space.start)):
            raise ValueError(f"the observation {value} is outside {space}")
    return value


def layout_of(observations: Space, actions: Actions) -> list[str]:
    """Describe all in these spaces that decides how a step is stored."""
    layout = []
    for keys, space in leaves(observations).items():
        text = f"{name_of(keys)} as {_form(space)}"
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            text += f" from {np.asarray(space.start).tolist()}"
        elif isinstance(space, spaces.Box) and len(space.shape) > 1 and space.low.dtype.kind != "f":
            text += f" from {space.low.min()} to {space.high.max()}"  # which scale its pixels
        layout.append(text)
    return [*layout, f"actions from {actions.start}"]


def refuse_other_layout(dataset: DatasetFolder, config: EnvConfig) -> None:
    """Refuse an env that stores its steps otherwise than a dataset that was imported with none."""
    if dataset.header.layout is None:
        return
    env = Playable(config)
    pairs = zip(layout_of(env.observations, env.actions), dataset.header.layout, strict=False)
    for ours, theirs in pairs:
        if ours != theirs:
            raise InputError(
                f"{config.env} has {ours} where {dataset.path} has {theirs}; import the source "
                f"again with --env {config.env}"
            )
