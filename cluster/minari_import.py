"""`import minari`, and finding the env here that a Minari dataset was played in."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from actors import atari
from actors.config import MAX_ACTIONS, EnvConfig
from actors.envs import probe
from actors.interfaces import Rules
from actors.recording import header_of
from actors.views import Observer
from cluster.terminal import Terminal
from replay.dataset import Dataset, Header
from replay.episode import counted
from replay.errors import InputError
from replay.spec import ObsSpec


def import_minari(
    source: Path, folder: Path, settings: Mapping[str, Any], terminal: Terminal
) -> None:
    from replay.formats import minari

    reader, env = minari.Source(source), settings.get("env")
    pack: Callable[[list[Any]], Any]
    if header := reader.exported_header:
        if env:
            raise InputError(f"{source} is an export of Playfield's, which needs no --env")
        pack = partial(minari.pack_export, header.obs)
    else:
        if reader.num_actions > MAX_ACTIONS:
            raise InputError(f"{source} has more than {MAX_ACTIONS:,} actions")
        defaults = EnvConfig.model_construct(env=str(source))  # the name is for errors
        observer = Observer(reader.dataset.observation_space, defaults, Rules())
        header = Header(
            source=f"Minari {reader.dataset.id}",
            env=None,
            protocol={},
            obs=observer.spec,
            num_actions=reader.num_actions,
        )
        header = _with_env(header, env, reader.dataset.env_spec)

        def pack(observations: list[Any]) -> Any:
            return observer.pack([observer.read(each) for each in observations])

    with terminal.bar("steps", reader.dataset.total_steps) as advance:
        episodes = reader.episodes(pack, header.last_frames)
        Dataset.create(folder, header).add_all(counted(episodes, advance))
    if header.env is None:
        terminal.print(
            "The dataset names no env, since none that runs here is known to match; --env gives one"
        )


def _with_env(
    header: Header, env: str | None, played: gym.envs.registration.EnvSpec | None
) -> Header:
    """Add the env that the user names, or else a registered one that plays as the source's did."""
    settings = _same_env(played)
    if env and (settings or {}).get("env") != env:
        settings = {"env": env}
    if settings is None:
        return header
    config = EnvConfig.model_validate(settings)
    try:
        spec, _ = probe(config)
    except InputError:
        if env:
            raise
        return header  # registered, but what it needs is not installed
    if played and played.entry_point == atari.ENTRY_POINT:
        named = gym.registry.get(config.env.rpartition(":")[2])
        if named is None or atari.rules(named.kwargs) != atari.rules(played.kwargs):
            raise InputError(f"{env} has other rules than the source's, {played.kwargs}")

    def form(obs: ObsSpec, actions: int) -> str:
        views = (f"{view.shape}{' binary' * view.binary}" for view in obs.views)
        return f"views {', '.join(views)} and {actions} actions"

    ours, theirs = form(spec.obs, spec.num_actions), form(header.obs, header.num_actions)
    if ours != theirs and env:
        raise InputError(f"{env} has {ours}, but {header.source} has {theirs}")
    return header_of(config, spec, header.source) if ours == theirs else header


def _same_env(played: gym.envs.registration.EnvSpec | None) -> dict[str, Any] | None:
    """Only ids that are registered here count: a file's own entry point is never run."""
    if played is None or played.additional_wrappers:
        return None
    if played.entry_point == atari.ENTRY_POINT:
        return atari.settings_like(played.kwargs, played.max_episode_steps)
    known, options = gym.registry.get(played.id), dict(played.kwargs)
    options.pop("render_mode", None)
    if known is None or (known.entry_point, known.kwargs) != (played.entry_point, options):
        return None
    if played.max_episode_steps == known.max_episode_steps:
        return {"env": played.id}
    return None
