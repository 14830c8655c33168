"""The `import` command. What it makes gets its name only once it is whole."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from playfield.actors.config import EnvConfig
from playfield.actors.envs.interfaces import Rules
from playfield.actors.envs.make import probe
from playfield.actors.envs.views import ImageReader
from playfield.actors.recording import header_of
from playfield.cluster.datasets.human_imports import import_atari_head, import_grand_challenge
from playfield.cluster.datasets.inspection import describe, summary_line
from playfield.cluster.datasets.minari_import import import_minari
from playfield.cluster.terminal import Terminal
from playfield.learners.core.config.build import validated
from playfield.replay.common.errors import InputError, unknown
from playfield.replay.common.stores import check_place, new_folder
from playfield.replay.datasets.dataset import DatasetFolder
from playfield.replay.datasets.episode import Episode
from playfield.replay.datasets.formats import dqn_replay


def import_data(name: str, source: Path, out: str, settings: Mapping[str, Any]) -> int:
    """Make a dataset at `out` of a source in the format `name`, and return the exit code.

    `settings` are an env's. Only sources of whole screenshots take others than `env`.
    """
    importers = {
        "dqn-replay": _import_dqn_replay,
        "minari": import_minari,
        "atari-head": import_atari_head,
        "grand-challenge": import_grand_challenge,
        "doom-hdf5": _import_doom_hdf5,
    }
    if name not in importers:
        raise unknown("format", name, importers)
    others = settings.keys() - {"env"}
    if others and name in ("dqn-replay", "minari"):
        raise InputError(f"--{min(others).replace('_', '-')} is not a setting of import {name}")
    check_place(out, "choose another --out")
    terminal = Terminal()
    with new_folder(out) as folder:
        importers[name](source, folder, settings, terminal)
        if not DatasetFolder(folder).parts():
            raise InputError(f"{source} has no whole episode")
        facts = describe(folder)
    terminal.print(summary_line(out, facts))
    return 0


def _import_dqn_replay(
    source: Path, folder: Path, settings: Mapping[str, Any], terminal: Terminal
) -> None:
    files = dqn_replay.find_files(source)
    env = settings.get("env")
    games = {dqn_replay.game_of(file) for file in files}
    if len(games - {None}) > 1:
        raise InputError(f"{source} holds several games; import one game's folder")
    if env is None:
        if None in games:
            raise InputError(f"{source} is not laid out as <Game>/<run>/replay_logs; give --env")
        env = _as_registered(f"ALE/{games.pop()}-v5")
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
    dataset = DatasetFolder.create(folder, header)
    skipped = 0
    with terminal.bar("rows", total) as advance:
        for file in files:
            buffer = dqn_replay.Buffer(file, spec.num_actions)
            dataset.add_all(buffer.episodes(advance))
            skipped += buffer.partial_steps
    terminal.print(f"Read {len(files)} file(s), and left out {skipped:,} steps of cut episodes")


def _as_registered(env: str) -> str:
    """Return the id in the registry's letter case, which a folder's name may not have."""
    spellings = {name.lower(): name for name in gym.registry}
    return spellings.get(env.lower(), env)


def _import_doom_hdf5(
    source: Path, folder: Path, settings: Mapping[str, Any], terminal: Terminal
) -> None:
    from playfield.replay.datasets.formats import doom_hdf5

    files = doom_hdf5.find_files(source)
    config = validated(EnvConfig, settings)
    if not config.is_doom:
        raise InputError("these files do not name their scenario; give --env doom/NAME or a .cfg")
    spec, _ = probe(config)
    num_variables = len(spec.protocol["variables"])
    num_buttons = len(spec.protocol["buttons"])

    def pack(screens: np.ndarray, variables: np.ndarray) -> np.ndarray:
        space = gym.spaces.Box(0, 255, screens.shape[1:], np.uint8)
        read = ImageReader("screen", space, config.model_copy(update=spec.settings), Rules())
        images = np.stack([read(screen) for screen in screens])
        return spec.obs.pack({"screen": images, "variables": variables})

    def episodes(advance: Callable[[int], None]) -> Iterator[Episode]:
        for file in files:
            episode = doom_hdf5.read(file, num_variables, num_buttons, spec.num_actions, pack)
            if episode is not None:
                yield episode
            advance(1)

    with terminal.bar("files", len(files)) as advance:
        dataset = DatasetFolder.create(folder, header_of(config, spec, "ViZDoom episodes in HDF5"))
        dataset.add_all(episodes(advance))
    empty = len(files) - len(dataset.listed())
    terminal.print(f"Read {len(files):,} file(s), {empty:,} of them empty. They hold no rewards")
