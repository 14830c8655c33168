"""Time Stable-Baselines3's A2C on Pong, in one arrangement."""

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
    """Train past the start-up, and print the speed as one JSON line."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("threads", 2), ("rollout", 5), ("seconds", 60)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--subprocesses", action="store_true")
    args = parser.parse_args()
    gym.register_envs(ale_py)
    kind: Any = SubprocVecEnv if args.subprocesses else DummyVecEnv
    options = {"start_method": "fork"} if args.subprocesses else {}
    envs = make_atari_env("PongNoFrameskip-v4", ENVS, 0, vec_env_cls=kind, vec_env_kwargs=options)
    torch.set_num_threads(args.threads)
    model = A2C("CnnPolicy", VecFrameStack(envs, 4), n_steps=args.rollout, device="cpu")
    model.learn(1_000)
    before = model.num_timesteps
    started = time.perf_counter()
    while time.perf_counter() - started < args.seconds:
        model.learn(1_000, reset_num_timesteps=False)
    speed = (model.num_timesteps - before) / (time.perf_counter() - started)
    envs.close()
    parameters = sum(weight.numel() for weight in model.policy.parameters())
    print(json.dumps({"steps_per_second": speed, "parameters": parameters}))


if __name__ == "__main__":
    main()
