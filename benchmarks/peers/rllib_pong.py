"""The RLlib peers share this env."""

from typing import Any

import ale_py
import gymnasium as gym
import numpy as np


def make_pong(options: dict[str, bool]) -> gym.Env[Any, Any]:
    """Return Pong with stacks of (84, 84, 4), as bytes or, with `floats`, from 0 to 1."""
    gym.register_envs(ale_py)
    env: gym.Env[Any, Any] = gym.make("PongNoFrameskip-v4", disable_env_checker=True)
    env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)
    space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda obs: np.moveaxis(obs, 0, 2).copy(), space)
    if options["floats"]:
        scaled = gym.spaces.Box(0, 1, space.shape, np.float32)
        env = gym.wrappers.TransformObservation(env, lambda obs: obs / np.float32(255), scaled)
    return env
