"""An env's id is turned into a batch of running envs here."""

import importlib
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari import vector as atari
from playfield.actors.envs.atari.wrapper import Maker
from playfield.actors.envs.gym_envs import GymEnvs
from playfield.actors.envs.interfaces import Envs, EnvSpec
from playfield.actors.envs.working_folder import envs_own_folder
from playfield.replay.common import plugins
from playfield.replay.common.errors import InputError, unknown
from playfield.replay.frames import BLOCK_FRAMES, compress

PROBE_STEPS = 128

gym.register("hexagon", "playfield.actors.envs.hexagon:Hexagon")


def make_envs(
    config: EnvConfig, seeds: Sequence[int], threads: int = 1, film: bool = False
) -> Envs:
    """Return a batch with one env for each seed. With `film`, the first can be rendered."""
    if not config.is_doom:
        entry = _registration(config.env)
        if atari.fits_vector_env(entry):
            return atari.AtariEnvs(config, entry, seeds, threads, film)
    return make_gym_envs(config, seeds, film)


def make_gym_envs(config: EnvConfig, seeds: Sequence[int], film: bool = False) -> GymEnvs:
    """Return a batch of Gymnasium envs, even for a game that ALE's vector env would run faster."""
    if config.is_doom:
        from playfield.actors.envs.doom.env import DoomEnv

        return GymEnvs(config, partial(DoomEnv, config), seeds, film)
    make = partial(gym.make, _registration(config.env).id, disable_env_checker=True)
    return GymEnvs(config, Maker(config, make), seeds, film)


def probe(config: EnvConfig) -> tuple[EnvSpec, float]:
    """Play briefly at random, and return the env's spec and the bytes of one compressed frame."""
    if config.is_doom:
        from playfield.actors.envs.doom.vetting import vet

        vet(config)
    with closing(make_envs(config, [0])) as envs:
        actions = np.random.default_rng(0).integers(envs.spec.num_actions, size=(PROBE_STEPS, 1))
        frames = np.concatenate([envs.step(action).frame for action in actions])
    # An episode often opens with a still picture, so the largest block is the better guide.
    return envs.spec, max(len(block) for block in compress(frames)) / BLOCK_FRAMES


def _registration(env: str) -> Registration:
    """Return Gymnasium's entry for an id, after importing the module of a `module:Id`."""
    module, _, name = env.rpartition(":")
    if module:
        _import(module, name)
    if name.lower().endswith(".wad"):
        raise InputError(f"env = {name}: give the .cfg that names this .wad")
    if name not in gym.registry:
        raise unknown("env", name, gym.registry)
    return gym.registry[name]


def _import(module: str, name: str) -> None:
    plugins.add_working_folder()
    try:
        with envs_own_folder():
            importlib.import_module(module)
    except (Exception, SystemExit) as error:  # the module is the user's code
        raise InputError(f"cannot import {module!r} for env {name!r}: {error!r}") from error
