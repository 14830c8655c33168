"""Finding the env here that a Minari dataset was played in, and seeing the data as it would."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import Rules
from playfield.actors.envs.views import Observer
from playfield.actors.recording import header_of
from playfield.cluster.datasets import minari_atari as atari
from playfield.cluster.datasets.layout import Playable, checked_choice, difference, layout_of
from playfield.cluster.datasets.minari_wrappers import are_alike, as_stored, wrappers_of
from playfield.learners.core.config.build import validated
from playfield.replay.common.errors import InputError
from playfield.replay.datasets.dataset import Header
from playfield.replay.datasets.formats.minari_source import Pack, Source
from playfield.replay.datasets.formats.spaces import Actions, Space, map_leaves


@dataclass(frozen=True)
class Match:
    """A match says how a source becomes a dataset."""

    header: Header
    pack: Pack
    actions: Actions
    why_no_env: str | None = None


def match_env(source: Source, env: str | None) -> Match:
    """Match the env that the user names, or else a registered one that plays as the source's did.
    Only ids that are registered here count: a file's own entry point is never run."""
    if env:
        return _with_env(source, env)
    played = source.dataset.env_spec
    if game := atari.game_played(played):
        # With no env, nothing would keep training from playing under another protocol.
        return _with_env(source, atari.id_like(game))
    found = _same_id(played)
    if found is None:
        return _without_env(source, "none that runs here is known to match; --env gives one")
    try:
        return _with_env(source, found)
    except InputError as error:
        return _without_env(source, str(error))


def _same_id(played: Registration | None) -> str | None:
    """Return the source's id if the env that is registered under it here plays alike."""
    if played is None or played.id not in gym.registry:
        return None
    known = gym.registry[played.id]
    ours, theirs = (as_stored(each.kwargs) | {"render_mode": None} for each in (known, played))
    is_same = known.entry_point == played.entry_point and ours == theirs
    if not is_same or not are_alike(wrappers_of(known), wrappers_of(played)):
        return None
    # Our own limit can cut an episode short, and cannot lift the env's.
    if (played.max_episode_steps or np.inf) > (known.max_episode_steps or np.inf):
        return None
    return played.id


def _with_env(source: Source, name: str) -> Match:
    """Match the source to this env, or raise an InputError that says how they differ."""
    played = source.dataset.env_spec
    env = Playable(validated(EnvConfig, {"env": name}))
    recipe = atari.Recipe()
    if env.spec.is_atari:
        env, recipe = _as_the_source_played(source, env)
    elif game := atari.game_played(played):
        raise InputError(f"{name} has other rules than the source's, {game.rules}")
    elif played and played.id == name.rpartition(":")[2] and played.max_episode_steps:
        limit = {"max_episode_steps": played.max_episode_steps}
        env = Playable(validated(EnvConfig, {"env": name, **limit}))

    if env.actions.n != source.actions.n:
        views = ", ".join(view.describe() for view in env.spec.obs.views)
        raise InputError(
            f"{name} has views {views} and {env.actions.n} actions, but {_title(source)} has "
            f"{source.actions.n} actions"
        )
    if recipe.takes_screens and source.observations.shape:
        space = recipe.screen_space(source.observations)
        observer = Observer(space, env.config, env.rules)
        pack = _packer(observer, recipe.screen)
    elif problem := difference(env.observations, source.observations):
        raise InputError(f"{name} observes {problem}")
    else:
        observer = Observer(env.observations, env.config, env.rules)
        pack = _packer(observer, _checker(env.observations))
    if observer.spec != env.spec.obs:
        raise InputError(f"{name} observes {env.observations}, unlike {_title(source)}")
    header = header_of(env.config, env.spec, _title(source))
    header.clipped_rewards = recipe.clipped_rewards
    return Match(header, pack, env.actions)


def _as_the_source_played(source: Source, env: Playable) -> tuple[Playable, atari.Recipe]:
    """Return the Atari env under the settings that the source played with, and their recipe."""
    played = source.dataset.env_spec
    name = env.config.env
    ours = atari.game_behind(name)
    theirs = atari.game_played(played)
    if theirs is None:
        # With a factory's spec, or with none, we have the user's word that it was this env.
        theirs = atari.Game(ours.options, wrappers_of(played) if played else ours.wrappers)
    recipe = atari.recipe_for(name, ours, theirs, int(source.actions.n))
    if played is None:  # data of unknown making may have been shrunk, pooled or skipped in any way
        recipe.takes_screens = False
    config = validated(EnvConfig, {"env": name, **recipe.settings})
    frames_per_step = Playable(config).spec.protocol["frame_skip"]
    own_limit = played.max_episode_steps if played else None
    limit = atari.step_limit(theirs, own_limit, frames_per_step, source.longest_episode())
    return Playable(config.model_copy(update={"max_episode_steps": limit})), recipe


def _without_env(source: Source, reason: str) -> Match:
    """Match the source to its own spaces."""
    defaults = EnvConfig.model_construct(env=_title(source))  # the name is for errors
    observer = Observer(source.observations, defaults, Rules())
    header = Header(
        source=_title(source),
        env=None,
        protocol={},
        obs=observer.spec,
        num_actions=int(source.actions.n),
        layout=layout_of(source.observations, source.actions),
    )
    pack = _packer(observer, _checker(source.observations))
    return Match(header, pack, source.actions, why_no_env=reason)


def _title(source: Source) -> str:
    return f"Minari {source.dataset.id}"


def _checker(space: Space) -> Callable[[Any], Any]:
    return lambda obs: map_leaves(space, obs, checked_choice)


def _packer(observer: Observer, prepare: Callable[[Any], Any]) -> Pack:
    def pack(observations: list[Any]) -> np.ndarray:
        return observer.pack([observer.read(prepare(each)) for each in observations])

    return pack
