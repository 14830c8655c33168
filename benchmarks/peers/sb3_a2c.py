"""Stable-Baselines3's A2C on Pong, in one arrangement. Prints its speed as one JSON line."""

import argparse
import json
import time
from typing import Any

import ale_py
import gymnasium as gym
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

ENVS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("threads", 2), ("rollout", 5), ("seconds", 60)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--subprocesses", action="store_true")
    args = parser.parse_args()
    gym.register_envs(ale_py)
    kind: Any = SubprocVecEnv if args.subprocesses else DummyVecEnv
    options = {"start_method": "fork"} if args.subprocesses else {}
    games = make_atari_env("PongNoFrameskip-v4", ENVS, 0, vec_env_cls=kind, vec_env_kwargs=options)
    torch.set_num_threads(args.threads)
    model = A2C("CnnPolicy", VecFrameStack(games, 4), n_steps=args.rollout, device="cpu")
    model.learn(1_000)
    before, started = model.num_timesteps, time.perf_counter()
    while time.perf_counter() - started < args.seconds:
        model.learn(1_000, reset_num_timesteps=False)
    speed = (model.num_timesteps - before) / (time.perf_counter() - started)
    games.close()
    parameters = sum(weight.numel() for weight in model.policy.parameters())
    print(json.dumps({"steps_per_second": speed, "parameters": parameters}))


if __name__ == "__main__":
    main()
