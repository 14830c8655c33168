"""From an env id to a batch of running envs."""

import importlib
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari import vector as atari
from playfield.actors.envs.atari.wrapper import Maker
from playfield.actors.envs.gym_envs import GymEnvs
from playfield.actors.envs.interfaces import Envs, EnvSpec
from playfield.actors.envs.working_folder import envs_own_folder
from playfield.replay.common import plugins
from playfield.replay.common.errors import InputError, unknown
from playfield.replay.frames import BLOCK_FRAMES, compress

gym.register("hexagon", "playfield.actors.envs.hexagon:Hexagon")


def make_envs(
    config: EnvConfig, seeds: Sequence[int], threads: int = 1, film: bool = False
) -> Envs:
    """One env for each seed. With `film`, the first can be rendered."""
    if config.is_doom:
        from playfield.actors.envs.doom.env import DoomEnv

        return GymEnvs(config, partial(DoomEnv, config), seeds, film)
    module, _, name = config.env.rpartition(":")
    if module:
        _import(module, name)
    if name.lower().endswith(".wad"):
        raise InputError(f"env = {name}: give the .cfg that names this .wad")
    if name not in gym.registry:
        raise unknown("env", name, gym.registry)
    if atari.fits_vector_env(entry := gym.registry[name]):
        return atari.AtariEnvs(config, entry, seeds, threads, film)
    return GymEnvs(
        config, Maker(config, partial(gym.make, name, disable_env_checker=True)), seeds, film
    )


def _import(module: str, name: str) -> None:
    plugins.add_working_folder()
    try:
        with envs_own_folder():
            importlib.import_module(module)
    except (Exception, SystemExit) as error:  # the module is the user's code
        raise InputError(f"cannot import {module!r} for env {name!r}: {error!r}") from error


def probe(config: EnvConfig) -> tuple[EnvSpec, float]:
    """Play briefly at random. Returns the env's spec and the bytes of one compressed frame."""
    if config.is_doom:
        from playfield.actors.envs.doom.vetting import vet

        vet(config)
    with closing(make_envs(config, [0])) as envs:
        actions = np.random.default_rng(0).integers(envs.spec.num_actions, size=(128, 1))
        frames = np.concatenate([envs.step(action).frame for action in actions])
    # The opening of a game is often a still picture, so the largest block is the better guide.
    return envs.spec, max(len(block) for block in compress(frames)) / BLOCK_FRAMES
