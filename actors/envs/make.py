"""An env's id is turned into a batch of running envs here."""

import importlib
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from playfield.actors.config import EnvConfig
from playfield.actors.envs.atari import vector as atari
from playfield.actors.envs.atari.protocol import check_keywords
from playfield.actors.envs.atari.wrapper import Maker
from playfield.actors.envs.gym_envs import Env, GymEnvs
from playfield.actors.envs.interfaces import Envs, EnvSpec
from playfield.actors.envs.registered import make_registered
from playfield.actors.envs.working_folder import envs_own_folder
from playfield.actors.envs.wrapping import with_wrapper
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
        if entry.entry_point == atari.ENTRY_POINT:
            check_keywords(config.keywords)
        if has_emulator_threads(config):
            return atari.AtariEnvs(config, entry, seeds, threads, film)
    return make_gym_envs(config, seeds, film)


def has_emulator_threads(config: EnvConfig) -> bool:
    """Tell whether the envs run on ALE's vector env, whose threads step them."""
    if config.is_doom or config.wrapper is not None:
        return False
    return atari.fits_vector_env(_registration(config.env), config.keywords)


def make_gym_envs(config: EnvConfig, seeds: Sequence[int], film: bool = False) -> GymEnvs:
    """Return a batch of Gymnasium envs, even for a game that ALE's vector env would run faster."""
    if config.wrapper is not None:  # now, since an env may go to another folder
        plugins.load("wrapper", config.wrapper, config.code)
    if config.is_doom:
        return GymEnvs(config, partial(_make_doom, config), seeds, film)
    make = partial(make_registered, config, _registration(config.env))
    return GymEnvs(config, Maker(config, make), seeds, film)


def probe(config: EnvConfig) -> tuple[EnvSpec, float]:
    """Play briefly at random, and return the env's spec and the bytes of one compressed frame."""
    if config.is_doom:
        from playfield.actors.envs.doom.vetting import vet

        vet(config)
    with closing(make_envs(config, [0])) as envs:
        if isinstance(envs, GymEnvs):
            envs.forgives_wrapper = False
        actions = np.random.default_rng(0).integers(envs.spec.num_actions, size=(PROBE_STEPS, 1))
        frames = np.concatenate([envs.step(action).frame for action in actions])
    # An episode often opens with a still picture, so the largest block is the better guide.
    return envs.spec, max(len(block) for block in compress(frames)) / BLOCK_FRAMES


def _make_doom(config: EnvConfig, **options: Any) -> Env:
    from playfield.actors.envs.doom.env import DoomEnv

    render_mode = (config.keywords | options).get("render_mode")
    return with_wrapper(config, DoomEnv(config, render_mode))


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
