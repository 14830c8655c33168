"""`import`. What it makes gets its name only once it is whole."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from actors import atari
from actors.config import MAX_ACTIONS, EnvConfig
from actors.envs import probe
from actors.recording import header_of
from actors.views import ImageReader, Observer
from cluster.human_imports import import_atari_head, import_grand_challenge
from cluster.inspection import describe, summary_line
from cluster.monitor import Terminal
from learners.settings import validated
from replay.dataset import Dataset, Header
from replay.episode import Episode, counted
from replay.errors import InputError, unknown
from replay.formats import dqn_replay
from replay.spec import ObsSpec
from replay.stores import check_place, new_folder


def import_data(name: str, source: Path, out: str, settings: Mapping[str, Any]) -> int:
    """`settings` are an env's. Only sources of whole screenshots take others than `env`."""
    importers = {
        "dqn-replay": _import_dqn_replay,
        "minari": _import_minari,
        "atari-head": import_atari_head,
        "grand-challenge": import_grand_challenge,
        "doom-hdf5": _import_doom_hdf5,
    }
    if name not in importers:
        raise unknown("format", name, importers)
    if name in ("dqn-replay", "minari") and (others := settings.keys() - {"env"}):
        raise InputError(f"--{min(others).replace('_', '-')} is not a setting of import {name}")
    check_place(out, "choose another --out")
    terminal = Terminal()
    with new_folder(out) as folder:
        importers[name](source, folder, settings, terminal)
        if not Dataset(folder).parts():
            raise InputError(f"{source} has no whole episode")
        facts = describe(folder)
    terminal.print(summary_line(out, facts))
    return 0


def _import_dqn_replay(
    source: Path, folder: Path, settings: Mapping[str, Any], terminal: Terminal
) -> None:
    files, env = dqn_replay.find_files(source), settings.get("env")
    games = {dqn_replay.game_of(file) for file in files}
    if len(games - {None}) > 1:
        raise InputError(f"{source} holds several games; import one game's folder")
    if env is None:
        if None in games:
            raise InputError(f"{source} is not laid out as <Game>/<run>/replay_logs; give --env")
        env = f"ALE/{games.pop()}-v5"
        env = {name.lower(): name for name in gym.registry}.get(env.lower(), env)
    config = EnvConfig.model_validate(
        {"env": env, "max_noops": 0, "max_episode_steps": dqn_replay.MAX_EPISODE_STEPS}
    )
    spec, _ = probe(config)
    if spec.protocol.get("sticky_actions") != 0.25:
        raise InputError(
            f"env = {env}: DQN Replay was played with sticky actions, as ALE/Pong-v5 is"
        )
    header = header_of(config, spec, "DQN Replay")
    header = header.model_copy(update={"clipped_rewards": True, "last_frames": False})
    # A fault in the small files of the last checkpoint should not wait for all the frames.
    total = sum(dqn_replay.Buffer(file, spec.num_actions).capacity for file in files)
    dataset, skipped = Dataset.create(folder, header), 0
    with terminal.bar("rows", total) as advance:
        for file in files:
            buffer = dqn_replay.Buffer(file, spec.num_actions)
            dataset.add_all(buffer.episodes(advance))
            skipped += buffer.partial_steps
    terminal.print(f"Read {len(files)} file(s), and left out {skipped:,} steps of cut episodes")


def _import_doom_hdf5(
    source: Path, folder: Path, settings: Mapping[str, Any], terminal: Terminal
) -> None:
    from replay.formats import doom_hdf5

    files = doom_hdf5.find_files(source)
    if not (config := validated(EnvConfig, settings)).is_doom:
        raise InputError("these files do not name their scenario; give --env doom/NAME or a .cfg")
    spec, _ = probe(config)
    sizes = len(spec.protocol["variables"]), len(spec.protocol["buttons"]), spec.num_actions

    def pack(screens: np.ndarray, variables: np.ndarray) -> np.ndarray:
        read = ImageReader("screen", gym.spaces.Box(0, 255, screens.shape[1:], np.uint8), config)
        return spec.obs.pack({"screen": np.stack(list(map(read, screens))), "variables": variables})

    def episodes(advance: Callable[[int], None]) -> Iterator[Episode]:
        for file in files:
            yield from filter(None, [doom_hdf5.read(file, *sizes, pack)])
            advance(1)

    with terminal.bar("files", len(files)) as advance:
        dataset = Dataset.create(folder, header_of(config, spec, "ViZDoom episodes in HDF5"))
        dataset.add_all(episodes(advance))
    empty = len(files) - sum(map(len, dataset.index().values()))
    terminal.print(f"Read {len(files):,} file(s), {empty:,} of them empty. They hold no rewards")


def _import_minari(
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
        observer = Observer(reader.dataset.observation_space, defaults)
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
